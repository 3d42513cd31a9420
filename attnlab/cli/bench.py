"""The command `attnlab bench`, which times attention, training, evaluation, generation and data."""

import argparse
import itertools
import logging
from pathlib import Path
from typing import Any

import jax

from attnlab.attention import selection
from attnlab.attention.backends import BackendName
from attnlab.attention.backends.base import MAX_ELEMENTS
from attnlab.attention.devices import current_device
from attnlab.bench import pipeline
from attnlab.bench.attention import AttentionTrial, backend_of, ours
from attnlab.bench.generation import time_generation
from attnlab.bench.workloads import VARIANTS, Workload
from attnlab.cli.config import Config, read_configs
from attnlab.cli.flags import flag_statements
from attnlab.errors import InputError, suggest
from attnlab.plots import to_png
from attnlab.reports import bench as report
from attnlab.reports.tables import to_json
from attnlab.storage.runs import replace_text

logger = logging.getLogger(__name__)


def run(options: argparse.Namespace) -> None:
    on_cpu = jax.default_backend() == "cpu"
    out = Path(options.out).expanduser()
    files = options.config or ["configs/quickstart.gin" if on_cpu else "configs/gpu.gin"]
    config = Config([*read_configs(files), *flag_statements(options)])
    experiment = config.experiment()
    workloads = _workloads(options, on_cpu)
    config.require_flags_read()
    for backend in (options.backend, experiment.model.backend):
        selection.require_device(backend, current_device())
    out.mkdir(parents=True, exist_ok=True)

    results: dict[str, Any] = {"machine": report.machine()}
    try:
        if set(options.only) - {"attention", "generation"}:
            logger.info("Timing %s.", " + ".join(files))
            results |= pipeline.time_parts(experiment, options.only)
        if "generation" in options.only:
            results["generation"] = time_generation(experiment, options.prompts, options.torch_python)
        if "attention" in options.only:
            results["attention"] = [_time_attention(workload, options.backend) for workload in workloads]
    except AssertionError as error:
        raise InputError(f"{error} A wrong result is not timed.") from error

    replace_text(out / "bench.json", to_json(results) + "\n")
    if "attention" in results:
        for name, figure in report.figures(results["attention"]).items():
            (out / f"{name}.png").write_bytes(to_png(figure))
    print(to_json(results) if options.json else report.as_text(results))
    logger.info("Saved in %s.", out)


def _workloads(options: argparse.Namespace, on_cpu: bool) -> list[Workload]:
    if unknown := set(options.variants or ()) - set(VARIANTS):
        raise InputError(f"--variants: there is no {min(unknown)}. {suggest(min(unknown), VARIANTS)}")
    heads = options.heads or (4 if on_cpu else 16)
    dim = options.head_dim or (64 if on_cpu else 128)
    dtype = options.dtype or ("float32" if on_cpu else "bfloat16")
    if options.batch_size * max(options.lengths) * heads * dim > MAX_ELEMENTS:
        raise InputError(f"At those sizes q has over {MAX_ELEMENTS:,} elements. Choose shorter --lengths.")
    return [
        Workload(
            name,
            VARIANTS[name](length),
            batch=options.batch_size,
            length=length,
            heads=heads,
            kv_heads=heads,
            dim=dim,
            dtype=dtype,
            packed=name == "documents",
        )
        for name, length in itertools.product(options.variants or VARIANTS, sorted(set(options.lengths)))
    ]


def _time_attention(workload: Workload, requested: BackendName) -> dict[str, Any]:
    logger.info("Timing %s at %s tokens.", workload.name, f"{workload.length:,}")
    shape = f"{workload.dtype}[{workload.batch},T,{workload.heads},{workload.dim}]"
    backend = backend_of(workload, requested, per_query=requested != "cudnn")
    timing = AttentionTrial(workload, ours(workload, backend)).run()
    return {"variant": workload.name, "shape": shape, "length": workload.length, "backend": backend.label, **timing}
