"""Compiles a training step for a mesh, without allocating anything, and says whether it fits."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from attnlab.attention import selection
from attnlab.attention.backends import Backend
from attnlab.data.batches import Batch
from attnlab.errors import InputError, is_out_of_memory
from attnlab.evaluation.by_layer import ByLayer
from attnlab.evaluation.losses import read_batch
from attnlab.models.build import build_model
from attnlab.models.weights import weight_shapes
from attnlab.sharding.placement import by_batch, replicated, shapes_on, shardings_of, weight_shardings
from attnlab.training import throughput
from attnlab.training.plan import Plan
from attnlab.training.step import Metrics, State, StepSpec, initial_state, train_step

MEMORY_ADVICE = (
    "These help: a higher Training.accumulation, Model.remat=True or 'full', Model.mlp_chunk, "
    "Model.scan_layers=False together with remat, "
    "Model.dtype='bfloat16', MESH with an 'fsdp' or 'context' axis, or a lower BATCH_SIZE or SEQ_LEN. "
    "--dry-run shows what a step needs."
)


class CompiledStep:
    """`train_step`, compiled for a plan on a mesh.

    Attributes:
        logged, unlogged: the programs for a step that is logged and for one that is not. Each takes
            `(state, batch, seed, step)`. They are the same, unless a backend needs a second pass for the entropy.
        state_shapes: the shapes of the `State` that they take, with their shardings.
        unstacked_shapes: the same, with each layer's weights apart, as in a checkpoint.
        backends: the attention backends that the compiled step holds.
    """

    def __init__(self, plan: Plan, mesh: Mesh, compiler_options: Any = None) -> None:
        self.plan = plan
        self.mesh = mesh
        base_shapes = weight_shapes(plan.start.merged_config()) if plan.start else {}
        self.spec = StepSpec.of(plan.experiment, base_shapes)
        shapes = jax.eval_shape(functools.partial(initial_state, self.spec), 0, base_shapes)
        self.unstacked_shapes: State = shapes_on(shapes, weight_shardings(mesh, shapes))
        self.state_shapes = self.spec.stacking.stack(self.unstacked_shapes)

        selection.examine(plan.checks)  # all at once, so that the checks run side by side
        self.logged = self._compile(train_step, compiler_options)
        _, metrics = self.logged.out_info
        backends = [group.backend for group in metrics.heads.stacked if group.backend]
        self.backends: list[Backend] = list(dict.fromkeys(backends))
        if all(backend.exact_entropy for backend in self.backends):
            self.unlogged = self.logged
        else:
            self.unlogged = self._compile(_train_step_without_statistics, compiler_options)
        self.memory_bytes = max(memory_bytes(self.logged), memory_bytes(self.unlogged))

    def require_memory(self) -> None:
        """Refuses a step that needs more memory than a device has. Only accelerators report a limit."""
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        if limit and self.memory_bytes > limit:
            sizes = f"{self.memory_bytes / 1e9:,.1f} GB on each device, and JAX may use {limit / 1e9:,.1f} GB"
            raise InputError(f"A step needs {sizes} (see XLA_PYTHON_CLIENT_MEM_FRACTION). {MEMORY_ADVICE}")

    def summary(self) -> dict[str, Any]:
        """The table of --dry-run. Its FLOPs assume that every row holds the same documents as the first."""
        experiment = self.plan.experiment
        model = dataclasses.replace(experiment.model, backend="xla")
        rows = experiment.training.batch_size

        @jax.jit
        def count_pairs(batch: Batch) -> ByLayer:  # the compiler removes all but the patterns' spans
            output, _, _ = read_batch(build_model(model), batch)
            return throughput.visible_pairs(model, output.stats)

        pairs_in_a_row = jax.device_get(count_pairs(self.plan.batch(0, np.arange(1))))
        state_bytes = sum(
            math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(self.state_shapes)
        )
        return {
            "parameters": self.plan.parameters,
            "mesh": {axis: size for axis, size in self.mesh.shape.items() if size > 1} or "one device",
            "type": model.dtype,
            "attention backend": " and ".join(backend.label for backend in self.backends) or "none reported",
            "tokens a step": rows * experiment.objective.seq_len,
            "TFLOP a step": rows * self.plan.flops.of_step(1, pairs_in_a_row) / 1e12,
            "GB on each device": self.memory_bytes / 1e9,
            "of it weights and optimiser": state_bytes / 1e9,
        }

    def _compile(self, step_fn: Callable, compiler_options: Any) -> jax.stages.Compiled:
        rows = self.plan.experiment.training.batch_size
        by_row = by_batch(self.mesh, rows)
        one_row = self.plan.batch(0, np.arange(1))
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype, sharding=by_row), one_row)
        integer = jax.ShapeDtypeStruct((), np.int32, sharding=replicated(self.mesh))
        out_shardings = shardings_of(self.state_shapes), replicated(self.mesh)
        jitted = jax.jit(functools.partial(step_fn, self.spec), donate_argnums=0, out_shardings=out_shardings)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jitted.lower(self.state_shapes, batch, integer, integer).compile(compiler_options)


def _train_step_without_statistics(*arguments: Any) -> tuple[State, Metrics]:
    """As this returns no entropy, the compiler drops whatever only the entropy needed."""
    state, metrics = train_step(*arguments)
    return state, metrics._replace(heads=ByLayer((), ()))


def memory_bytes(compiled: jax.stages.Compiled) -> int:
    """What a compiled program needs on each device: arguments, results and scratch."""
    sizes: Any = compiled.memory_analysis()
    new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes  # the others reuse donated arguments
    return sizes.argument_size_in_bytes + new_outputs + sizes.temp_size_in_bytes


@contextlib.contextmanager
def advice_on_memory() -> Iterator[None]:
    """Turns running out of memory into an `InputError` that says which settings help."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, InputError) or not is_out_of_memory(error):
            raise
        first_line = str(error).splitlines()[0][:160].rstrip(".")
        raise InputError(f"Out of memory ({first_line}). {MEMORY_ADVICE}") from error
