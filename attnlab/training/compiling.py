"""Compiles a training step for a mesh, without allocating anything, and says whether it fits."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from attnlab.attention import selection
from attnlab.attention.backends import Backend
from attnlab.data.batches import Batch
from attnlab.errors import InputError, is_out_of_memory
from attnlab.evaluation.losses import read_batch
from attnlab.models.build import build_model
from attnlab.models.weights import weight_shapes
from attnlab.sharding.placement import by_batch, replicated, shapes_on, weight_shardings
from attnlab.training import throughput
from attnlab.training.plan import Plan
from attnlab.training.step import State, Stepper

MEMORY_ADVICE = (
    "These help: a higher Training.accumulation, Model.remat=True or 'full', Model.mlp_chunk, "
    "Model.dtype='bfloat16', MESH with an 'fsdp' or 'context' axis, or a lower BATCH_SIZE or SEQ_LEN. "
    "--dry-run shows what a step needs."
)


class CompiledStep:
    def __init__(self, plan: Plan, mesh: Mesh, compiler_options: Any = None) -> None:
        self.plan, self.mesh, self.stepper, rows = (
            plan,
            mesh,
            Stepper(plan.experiment),
            plan.experiment.training.batch_size,
        )
        start = weight_shapes(plan.start.merged_config()) if plan.start else {}
        shapes = jax.eval_shape(self.stepper.initial_state, 0, start)
        self.shardings: State = weight_shardings(mesh, shapes)
        self.state: State = shapes_on(shapes, self.shardings)
        one_row = plan.batch(0, np.arange(1))
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype, sharding=by_batch(mesh, rows)), one_row
        )
        number = jax.ShapeDtypeStruct((), np.int32, sharding=replicated(mesh))

        def compiled(step: Callable) -> jax.stages.Compiled:
            jitted = jax.jit(step, donate_argnums=0, out_shardings=(self.shardings, replicated(mesh)))
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return jitted.lower(self.state, batch, number, number).compile(compiler_options)

        selection.examine(plan.checks)  # all at once, so that they run side by side
        self.advance = compiled(self.stepper.step)
        _, metrics = self.advance.out_info
        self.backends: list[Backend] = list(
            dict.fromkeys(each.backend for each in metrics.heads.values() if each.backend)
        )
        # Where entropy takes a second pass, only the steps that are logged pay for it.
        is_free = all(backend.exact_entropy for backend in self.backends)
        self.advance_unlogged = self.advance if is_free else compiled(self.stepper.step_without_entropy)
        self.memory_bytes = max(map(memory_bytes, (self.advance, self.advance_unlogged)))

    def require_room(self) -> None:
        """Only accelerators report a limit."""
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        if limit and self.memory_bytes > limit:
            sizes = f"{self.memory_bytes / 1e9:,.1f} GB on each device, and JAX may use {limit / 1e9:,.1f} GB"
            raise InputError(f"A step needs {sizes} (see XLA_PYTHON_CLIENT_MEM_FRACTION). {MEMORY_ADVICE}")

    def summary(self) -> dict[str, Any]:
        """FLOPs are those of the first row's documents, for each row of a batch."""
        model = dataclasses.replace(self.plan.experiment.model, backend="xla")
        rows = self.plan.experiment.training.batch_size

        def count_pairs(batch: Batch) -> jax.Array:  # all but the spans is dead code
            return throughput.visible_pairs(read_batch(build_model(model), batch)[0].stats)

        pairs = float(jax.jit(count_pairs)(self.plan.batch(0, np.arange(1))))
        state = sum(np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(self.state))
        return {
            "parameters": self.plan.parameters,
            "mesh": {axis: size for axis, size in self.mesh.shape.items() if size > 1} or "one device",
            "type": model.dtype,
            "attention backend": " and ".join(backend.label for backend in self.backends),
            "tokens a step": rows * self.plan.experiment.objective.seq_len,
            "TFLOP a step": rows * throughput.step_flops(model, self.plan.products, pairs) / 1e12,
            "GB on each device": self.memory_bytes / 1e9,
            "of it weights and optimiser": float(state) / 1e9,
        }


def memory_bytes(compiled: jax.stages.Compiled) -> int:
    """What a compiled program needs on each device: arguments, results and scratch."""
    sizes: Any = compiled.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    )


@contextlib.contextmanager
def advice_on_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, InputError) or not is_out_of_memory(error):
            raise
        raise InputError(f"Out of memory ({str(error).splitlines()[0][:160].rstrip('.')}). {MEMORY_ADVICE}") from error
