"""The workloads that speed is quoted on, and who runs each."""

import dataclasses

from benchmarks.peers.jobs import Case

OURS, WITHOUT_ENTROPY = "attnlab", "attnlab, no entropy"
TORCH_PEERS = ("torch", "torch-cudnn", "flex")

_GPU_ATTENTION = [
    Case("causal-4k", 8, 4096, target=1.1),
    Case("causal-32k", 1, 32768, target=1.05),
    Case("causal-8k-d64", 4, 8192, dim=64, target=1.05),
    Case("causal-8k-gqa", 4, 8192, heads=32, kv_heads=8, target=1.1),
    Case("window1024-32k", 1, 32768, window=1024, target=1.25),
    Case("window256-32k-d64", 1, 32768, dim=64, window=256, target=1.4),
    Case("sinks-32k", 1, 32768, window=1024, sinks=4, target=2),
    Case("documents-32k", 1, 32768, packed=True, target=1.5),
    Case("strided128-32k", 1, 32768, stride=128, target=15),
]
_OFF_THE_TABLE = [
    Case("causal-3000", 11, 3000),
    Case("causal-50000", 1, 50000, heads=12),
    Case("causal-8k-d96", 4, 8192, dim=96),
]
_CPU = {"heads": 4, "dim": 64, "dtype": "float32"}
_CPU_ATTENTION = [
    Case("causal-4k", 1, 4096, **_CPU, target=1),
    Case("window256-4k", 1, 4096, **_CPU, window=256),
    Case("strided64-4k", 1, 4096, **_CPU, stride=64),
    Case("causal-3000-d96", 1, 3000, heads=6, kv_heads=2, dim=96, dtype="float32", target=1),
    Case("causal-256", 16, 256, **_CPU, target=1),
]


def _training(case: Case, target: float | None, **sizes: int) -> Case:
    return dataclasses.replace(case, name=f"train-{case.name}", target=target, **sizes)


def gpu_entries(candidates: list[str]) -> list[tuple[Case, str]]:
    """The most telling first, since the run has a deadline."""
    entries = []
    for case in _GPU_ATTENTION:
        ranges = [] if case.sinks or case.stride else ["cudnn", "tokamax"]
        entries += [(case, name) for name in (OURS, *ranges, "torch-cudnn" if case.is_dense else "flex")]
    by_name = {case.name: case for case in _GPU_ATTENTION}
    for name, target in {"causal-4k": 1.2, "causal-32k": 1.2, "window1024-32k": 1.2, "strided128-32k": 4}.items():
        case = _training(by_name[name], target, heads=8, layers=12, hidden=2816, vocabulary=32768)
        peers = ["torch-cudnn" if case.is_dense else "flex", *([] if case.stride else ["cudnn"])]
        entries += [(case, name) for name in (OURS, *peers)]
    entries += [(case, OURS) for case in _OFF_THE_TABLE]
    for name in ("causal-32k", "window1024-32k", "window256-32k-d64"):
        entries += [(by_name[name], each) for each in (WITHOUT_ENTROPY, *(f"{OURS}, {each}" for each in candidates))]
    return entries + [(case, "flex") for case in _GPU_ATTENTION if case.is_dense]


def cpu_entries() -> list[tuple[Case, str]]:
    training = [_training(case, None, layers=2, hidden=704, vocabulary=8192) for case in _CPU_ATTENTION[:3]]
    entries = [(case, name) for case in _CPU_ATTENTION + training for name in (OURS, "jax.nn", "torch")]
    return [*entries, (_CPU_ATTENTION[0], WITHOUT_ENTROPY)]
