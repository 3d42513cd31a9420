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
from attnlab.bench.attention import AttentionTrial, ours
from attnlab.bench.workloads import Workload
from benchmarks.peers import jax_training
from benchmarks.peers.cases import OURS, WITHOUT_ENTROPY
from benchmarks.peers.jobs import Case, Job, serve


def workload_of(case: Case) -> Workload:
    pattern = attnlab.Window(case.window, case.sinks) if case.window else attnlab.Causal()
    variant = attnlab.Strided(case.stride) if case.stride else pattern
    sizes = case.batch, case.length, case.heads, case.key_heads, case.dim
    return Workload(case.name, variant, *sizes, case.dtype, case.packed)


def built_in(job: Job, implementation: str) -> Callable:
    case, index = job.case, jnp.arange(job.case.length)
    attend = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    if case.stride or case.sinks or case.packed:
        return lambda *qkv: attend(*qkv, mask=case.sees(index[:, None], index, jnp.asarray(job.segment_ids or 0)))
    return functools.partial(attend, is_causal=True, local_window_size=(case.window - 1, 0) if case.window else None)


def cudnn(job: Job) -> Callable:
    if not job.case.packed:
        return built_in(job, "cudnn")
    from jax._src.cudnn import fused_attention_stablehlo as fused  # packing has no public entry

    offsets = jnp.array([[*np.unique(job.segment_ids, return_index=True)[1], job.case.length]], jnp.int32)
    lengths = jnp.diff(offsets)
    packing = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
    mask, scale = fused.MaskType.PADDING_CAUSAL, job.case.dim**-0.5
    return functools.partial(fused.dot_product_attention, **packing, scale=scale, mask_type=mask)


def tokamax(job: Job) -> Callable:
    for name in ("xprof", "xprof.cli", "xprof.cli.tools"):  # only its profiler needs these
        sys.modules.setdefault(name, mock.MagicMock())
    from tokamax._src.ops.attention import api, base  # ranges of keys have no public entry

    case, first_keys = job.case, None
    if case.window:
        first_keys = jnp.maximum(jnp.arange(case.length) - case.window + 1, 0)
    elif case.packed:
        first_keys = jnp.asarray(np.searchsorted(job.segment_ids, job.segment_ids))
    return functools.partial(api.IMPLEMENTATIONS["mosaic_gpu"], mask=base.Mask(k_start=first_keys, is_causal=True))


PEERS = {"jax.nn": functools.partial(built_in, implementation="xla"), "cudnn": cudnn, "tokamax": tokamax}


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
        attnlab.Training(batch_size=case.batch, mesh={"data": 1}),
    )
    return TrainingTrial(Plan.of(experiment)).run


def prepare(job: Job) -> Callable[[], dict[str, Any]]:
    workload = workload_of(job.case)
    if job.contestant in PEERS:
        attend = PEERS[job.contestant](job)
        if job.case.layers:
            return jax_training.prepare(job.case, attend)
        return AttentionTrial(workload, lambda inputs: (attend(*inputs[:3]), None)).run
    if job.case.layers:
        return our_training(job)
    if job.contestant in (OURS, WITHOUT_ENTROPY):
        return AttentionTrial(workload, ours(workload, entropy=job.contestant == OURS)).run
    from attnlab.kernels.hopper import CANDIDATES

    return AttentionTrial(workload, ours(workload, CANDIDATES[job.contestant.removeprefix(f"{OURS}, ")])).run


if __name__ == "__main__":
    serve(prepare)
