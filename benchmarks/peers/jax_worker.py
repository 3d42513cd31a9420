"""Times attnlab, or a peer that a JAX user could pick, on one job."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import attnlab
from attnlab.bench.attention import AttentionTrial, backend_of, ours
from attnlab.bench.workloads import Workload
from attnlab.workers import serve
from benchmarks.peers import jax_training
from benchmarks.peers.cases import AS_IN_TRAINING, JLA, JLA_FUSED, WITHOUT_ENTROPY
from benchmarks.peers.jobs import Case, Job


def workload_of(case: Case) -> Workload:
    pattern: attnlab.Pattern = attnlab.Causal()
    if case.stride:
        pattern = attnlab.Strided(case.stride)
    elif case.window:
        pattern = attnlab.Window(case.window, case.sinks)
    return Workload(
        case.name, pattern, case.batch, case.length, case.heads, case.key_heads, case.dim, case.dtype, case.packed
    )


def job_of(case: Case, contestant: str, scratch: str) -> Job:
    ids = workload_of(case).segment_ids()
    return Job(case, contestant, scratch, None if ids is None else ids[0].tolist())


def built_in(job: Job, implementation: str) -> Callable:
    """JAX's own `dot_product_attention`. It gets a full mask for a pattern that it does not know."""
    case = job.case
    index = jnp.arange(job.case.length)
    attend = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    if case.stride or case.sinks or case.packed:
        return lambda *qkv: attend(*qkv, mask=case.mask(index[:, None], index, jnp.asarray(job.segment_ids or 0)))
    return functools.partial(attend, is_causal=True, local_window_size=(case.window - 1, 0) if case.window else None)


def cudnn(job: Job) -> Callable:
    if not job.case.packed:
        return built_in(job, "cudnn")
    from jax._src.cudnn import fused_attention_stablehlo as fused  # packing has no public entry

    _, starts, lengths = np.unique(job.segment_ids, return_index=True, return_counts=True)
    offsets = np.tile(np.int32([*starts, -1]), (job.case.batch, 1))
    lengths = np.tile(np.int32(lengths), (job.case.batch, 1))
    packing = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
    mask_type = fused.MaskType.PADDING_CAUSAL
    scale = job.case.dim**-0.5
    return functools.partial(fused.dot_product_attention, **packing, scale=scale, mask_type=mask_type)


def tokamax(job: Job) -> Callable:
    for name in ("xprof", "xprof.cli", "xprof.cli.tools"):  # only its profiler needs these
        sys.modules.setdefault(name, mock.MagicMock())
    from tokamax._src.ops.attention import api, base  # ranges of keys have no public entry

    case = job.case
    first_keys = None
    if case.window:
        first_keys = jnp.maximum(jnp.arange(case.length) - case.window + 1, 0)
    elif case.packed:
        first_keys = jnp.asarray(np.searchsorted(job.segment_ids, job.segment_ids))
    return functools.partial(api.IMPLEMENTATIONS["mosaic_gpu"], mask=base.Mask(k_start=first_keys, is_causal=True))


def jla(job: Job, backward: str = "ranged") -> Callable:
    """jax-linear-attention's own kernel. Left to choose, that library would call cuDNN, which is timed already."""
    from jla.ops.mosaic_gpu.attention import flash_attention

    ids = None if job.segment_ids is None else jnp.tile(jnp.asarray(job.segment_ids), (job.case.batch, 1))
    return functools.partial(
        flash_attention, segment_ids=ids, sliding_window=job.case.window or None, backward=backward
    )


PEERS = {
    "jax.nn": functools.partial(built_in, implementation="xla"),
    "cudnn": cudnn,
    "tokamax": tokamax,
    JLA: jla,
    JLA_FUSED: functools.partial(jla, backward="fused"),
}


def our_attention(workload: Workload, contestant: str) -> Callable[[], dict[str, Any]]:
    per_query = contestant != AS_IN_TRAINING
    backend = backend_of(workload, per_query=per_query)
    logged = AttentionTrial(workload, ours(workload, backend, entropy=contestant != WITHOUT_ENTROPY))
    if backend.exact_entropy:
        return lambda: {"backend": backend.label, **logged.run()}
    unlogged = AttentionTrial(workload, ours(workload, backend, entropy=False))
    log_every = attnlab.Training().log_every

    def measure() -> dict[str, Any]:
        """The mean over steps. This backend needs a second pass for the entropy, which only logged steps make."""
        on_logged_step = logged.run()
        on_other_steps = unlogged.run()
        means = {
            name: (on_logged_step[name] + (log_every - 1) * on_other_steps[name]) / log_every
            for name in ("forward_ms", "both_ms")
        }
        return {"backend": backend.label, **means}

    return measure


def our_training(job: Job) -> Callable[[], dict[str, Any]]:
    from attnlab.bench.pipeline import TrainingTrial
    from attnlab.cli.process import set_up
    from attnlab.training.plan import Plan

    set_up()
    case = job.case
    sizes = {"layers": case.layers, "width": case.heads * case.dim, "heads": case.heads, "mlp_width": case.hidden}
    experiment = attnlab.Experiment(
        attnlab.Model(attention=workload_of(case).variant, vocab_size=case.vocabulary, dtype=case.dtype, **sizes),
        attnlab.Data(str(Path(job.scratch, "text.txt"))),
        attnlab.Objective(case.length),
        attnlab.Optimizer(1e-4),
        attnlab.Training(batch_size=case.batch, mesh={"data": 1, "context": 1}),
    )
    return TrainingTrial(Plan.of(experiment)).run


def prepare(job: Job) -> Callable[[], dict[str, Any]]:
    """Compiles the job, and gives a function that times it."""
    workload = workload_of(job.case)
    if job.contestant in PEERS:
        attend = PEERS[job.contestant](job)
        if job.case.layers:
            return jax_training.prepare(job.case, attend)
        return AttentionTrial(workload, lambda inputs: (attend(inputs.q, inputs.k, inputs.v), None)).run
    return our_training(job) if job.case.layers else our_attention(workload, job.contestant)


if __name__ == "__main__":
    serve(prepare)
