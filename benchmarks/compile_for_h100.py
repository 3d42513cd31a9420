"""Compiles for an H100, or another GPU, on a machine without one. Needs the cuda extra and JAX_PLATFORMS=cpu.

python -m benchmarks.compile_for_h100                           each Hopper kernel's registers and spills
python -m benchmarks.compile_for_h100 --config=configs/gpu.gin  a whole training step's kernels and memory
"""

import argparse
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import attnlab
from attnlab.attention.backends import hopper
from attnlab.attention.doctor.worker import WITHOUT_AUTOTUNING
from attnlab.cli.config import Config, read_configs
from attnlab.cli.gin_files import read_flag
from attnlab.cli.main import positive
from attnlab.errors import InputError
from attnlab.models.positions import AlibiScores
from attnlab.reports.tables import Table
from attnlab.sharding.mesh import make_mesh
from attnlab.sharding.placement import replicated
from attnlab.training.compiling import CompiledStep
from attnlab.training.experiment import Experiment
from attnlab.training.plan import Plan
from benchmarks import gpu_targets

HEADS = 16
CANDIDATES = {backend.tuning.replace(" ", "-") or "default": backend for backend in hopper.TUNINGS}
KERNEL_CALLS = {"Mosaic kernels": "mosaic_gpu", "Triton kernels": "triton", "cuDNN kernels": "__cudnn$fmha"}
SCORE_MODS: dict[str, Any] = {
    "plain": None,
    "alibi": AlibiScores(HEADS),
    "soft-cap": lambda score, *_: 30 * jnp.tanh(score / 30),
}
_USAGE = re.compile(r"(\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers", re.DOTALL)


def compile_for(function: Callable, *shapes: Any, **jit_options: Any) -> jax.stages.Compiled:
    return jax.jit(function, **jit_options).lower(*shapes).compile(WITHOUT_AUTOTUNING)  # type: ignore[arg-type]


def _backward(attend: Callable, x: jax.ShapeDtypeStruct, through_entropy: bool) -> tuple:
    """The backward pass alone, as a function followed by the shapes of its arguments."""

    def differentiated(*qkv: jax.Array) -> Any:
        out, stats = attend(*qkv)
        return (out, stats.entropy) if through_entropy else out

    cotangents, vjp_fn = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=x.sharding),
        jax.eval_shape(functools.partial(jax.vjp, differentiated), x, x, x),
    )
    return lambda vjp_fn, cotangents: vjp_fn(cotangents), vjp_fn, cotangents


def kernel_rows(candidate: str, widths: list[int]) -> list[list[Any]]:
    """Compiles one tuning's kernels, and reads their usage. It takes over standard output, where ptxas reports."""
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    sharding = replicated(make_mesh({}, devices=gpu_targets.devices("h100")))
    rows = []
    for width, scores in itertools.product(widths, SCORE_MODS):
        options = {"pattern": attnlab.Causal(), "backend": CANDIDATES[candidate], "score_mod": SCORE_MODS[scores]}
        attend = functools.partial(attnlab.attend, return_stats=True, **options)
        x = jax.ShapeDtypeStruct((1, 32768, HEADS, width), jnp.bfloat16, sharding=sharding)
        passes = {"forward": (attend, x, x, x), "backward": _backward(attend, x, through_entropy=False)}
        if candidate == "default":  # every tuning takes the entropy's gradient with the same kernel
            passes["backward through entropy"] = _backward(attend, x, through_entropy=True)
        for name, (function, *shapes) in passes.items():
            with tempfile.TemporaryFile("w+") as report:
                os.dup2(report.fileno(), 1)
                compile_for(function, *shapes)
                report.seek(0)
                [(stores, loads, registers)] = _USAGE.findall(report.read())
            rows.append([candidate, width, scores, name, int(registers), int(stores), int(loads)])
    return rows


def kernel_table(candidates: list[str], widths: list[int]) -> Table:
    # Each candidate gets its own process. In one process, Mosaic would compile and report a shared kernel only once.
    context = multiprocessing.get_context("spawn")
    workers = max((os.cpu_count() or 1) // 2, 1)
    with concurrent.futures.ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        by_candidate = pool.map(kernel_rows, candidates, itertools.repeat(widths))
        rows = list(itertools.chain.from_iterable(by_candidate))
    header = ["candidate", "width", "scores", "pass", "registers at launch", "spill stores, B", "spill loads, B"]
    return Table("Causal kernels with entropy, for an H100", header, rows)


def step_table(experiment: Experiment, gpu: str, devices: int) -> Table:
    """The memory and the kernels of a whole training step."""
    mesh = make_mesh(experiment.training.mesh, experiment.work, gpu_targets.devices(gpu, devices))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # so that the model's type is the GPU's
        plan = Plan.of(experiment)
    step = CompiledStep(plan, mesh, WITHOUT_AUTOTUNING)
    rows = list(step.summary().items())
    for name, target in KERNEL_CALLS.items():
        programs = step.logged, step.unlogged
        logged, unlogged = ((each.as_text() or "").count(f'custom_call_target="{target}') for each in programs)
        rows.append((name, logged if logged == unlogged else f"{unlogged}, or {logged} on a logged step"))
    return Table(f"A step on {devices} x {gpu_targets.CARDS[gpu].name}, compiled and not run", ["", "value"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--widths", nargs="+", type=positive, default=[64, 128], metavar="N", help="of a head")
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help="a gin file; later ones win")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a binding: BATCH_SIZE=8")
    parser.add_argument("--devices", type=positive, default=1, metavar="N", help="GPUs that share the step")
    parser.add_argument("--gpu", choices=gpu_targets.CARDS, default="h100", help="for a step")
    options = parser.parse_args()
    if options.config or options.set:
        config = Config([*read_configs(options.config), *map(read_flag, options.set)])
        experiment = config.experiment()
        config.require_flags_read()
        print(step_table(experiment, options.gpu, options.devices).text())
    else:
        print(kernel_table(options.candidates, options.widths).text())


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"Error: {error}")
