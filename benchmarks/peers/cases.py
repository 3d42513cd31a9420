"""The workloads that speed is quoted on, and who runs each."""

import dataclasses

from benchmarks.peers.jobs import Case

OURS = "attnlab"
WITHOUT_ENTROPY = "attnlab, no entropy"
AS_IN_TRAINING = "attnlab, as in training"  # each head's entropy on logged steps, for which cuDNN may serve
JLA = "jax-linear-attention"
JLA_FUSED = "jax-linear-attention, fused backward"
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
# Lengths and widths that are not powers of two, and have no target.
_ODD_SIZES = [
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


def _torch_peer(case: Case) -> str:
    return "torch-cudnn" if case.is_dense else "flex"


def tiny(case: Case) -> Case:
    """The same paths through the code, at a size for a rehearsal."""
    sizes = {"length": 2048 if case.packed else 128, "batch": 1, "heads": 2, "kv_heads": case.kv_heads and 1, "dim": 8}
    model = {"layers": 1, "hidden": 16, "vocabulary": 512} if case.layers else {}
    return dataclasses.replace(case, window=min(case.window, 32), stride=min(case.stride, 8), **sizes, **model)


def gpu_entries() -> list[tuple[Case, str]]:
    """Each workload with each of its contestants. The most telling come first, since the run has a deadline."""
    entries = []
    plain = [case for case in _GPU_ATTENTION if not (case.sinks or case.stride)]  # the others need a mask of their own
    for case in _GPU_ATTENTION:
        contestants = [OURS, "cudnn", AS_IN_TRAINING, JLA] if case in plain else [OURS, "flex"]
        entries += [(case, name) for name in contestants]

    by_name = {case.name: case for case in _GPU_ATTENTION}
    for name, target in {"causal-4k": 1.2, "causal-32k": 1.2, "window1024-32k": 1.2, "strided128-32k": 4}.items():
        case = _training(by_name[name], target, heads=8, layers=12, hidden=2816, vocabulary=32768)
        entries += [(case, OURS), (case, _torch_peer(case))]
        if not case.stride:
            entries.append((case, "cudnn"))

    entries += [(case, name) for case in plain for name in (_torch_peer(case), "tokamax")]
    entries += [(case, name) for case in _ODD_SIZES for name in (OURS, "cudnn")]
    entries += [(by_name[name], WITHOUT_ENTROPY) for name in ("causal-32k", "window1024-32k")]
    entries += [(case, JLA_FUSED) for case in plain]
    return entries + [(case, "flex") for case in _GPU_ATTENTION if case.is_dense]


def cpu_entries() -> list[tuple[Case, str]]:
    at_4k = [case for case in _CPU_ATTENTION if case.length == 4096]
    training = [_training(case, None, layers=2, hidden=704, vocabulary=8192) for case in at_4k]
    entries = [(case, name) for case in _CPU_ATTENTION + training for name in (OURS, "jax.nn", "torch")]
    return [*entries, (_CPU_ATTENTION[0], WITHOUT_ENTROPY)]
