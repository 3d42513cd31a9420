"""Times how long a training step takes to compile, and to run, at several depths, with and without a scan."""

import argparse
import functools
import statistics
import time

import jax
import numpy as np

import attnlab
from attnlab.reports.tables import Table
from attnlab.sharding.mesh import make_mesh
from attnlab.sharding.placement import place_batch
from attnlab.training import resuming
from attnlab.training.compiling import CompiledStep
from attnlab.training.plan import Plan

BATCH_SIZE = 8
TIMED_STEPS = 5


def measure(layers: int, scan_layers: bool) -> list[float]:
    """The seconds to compile the step, to make the initial state and to take a step, and the step's megabytes."""
    jax.clear_caches()
    model = attnlab.Model(layers=layers, scan_layers=scan_layers)
    objective = attnlab.Objective(task=attnlab.Copy())  # it needs no data
    plan = Plan.of(attnlab.Experiment(model, objective=objective, training=attnlab.Training(batch_size=BATCH_SIZE)))
    mesh = make_mesh({"data": 1})
    with jax.set_mesh(mesh):
        started = time.perf_counter()
        compiled = CompiledStep(plan, mesh)
        compile_seconds = time.perf_counter() - started

        started = time.perf_counter()
        state = compiled.spec.stacking.stack(resuming.initial_state_on_mesh(compiled, {}), consume=True)
        jax.block_until_ready(state)
        initialise_seconds = time.perf_counter() - started

        step_seconds = []
        for step in range(TIMED_STEPS):
            batch = place_batch(mesh, BATCH_SIZE, functools.partial(plan.batch, step))
            started = time.perf_counter()
            state, _ = jax.block_until_ready(compiled.logged(state, batch, np.int32(0), np.int32(step)))
            step_seconds.append(time.perf_counter() - started)
    return [compile_seconds, initialise_seconds, statistics.median(step_seconds), compiled.memory_bytes / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    options = parser.parse_args()
    rows = [[layers, str(scan), *measure(layers, scan)] for layers in options.layers for scan in (False, True)]
    columns = ["layers", "scanned", "compiling, s", "initial state, s", "a step, s", "MB"]
    print(Table("A training step", columns, rows).text())


if __name__ == "__main__":
    main()
