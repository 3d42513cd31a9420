"""Ring attention: keys and values go round a ring of devices, and each device merges what it finds.

The rows are first striped, row i to device i % n. Every device then has queries and keys from all over the sequence,
so that causal work is even at every step, whatever the documents.

A ring of n devices runs n kernels and n - 1 transfers. No transfer depends on the kernel of its own step, so XLA can
overlap the two. The steps that send less lie outside the loop, since a transfer under `lax.cond` overlaps nothing.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs, Result


class KVShard(NamedTuple):
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads dim"]
    key_positions: Int[Array, "batch groups keys"]


@dataclasses.dataclass(frozen=True)
class Ring:
    """A problem has this device's queries and keys, and spans that count the keys of all devices."""

    kernel: Kernel
    axis: Any

    def forward(self, problem: KernelInputs, entropy: bool) -> Result:
        layout = _StripedLayout(self.axis, problem)

        @jax.jit  # so that the kernel is traced and lowered once
        def attend(local: KernelInputs) -> Result:
            return self.kernel.forward(local, entropy)

        def visit(step: Array, carry: tuple[KVShard, Result]) -> tuple[KVShard, Result]:
            shard, so_far = carry
            return _pass_on(shard, self.axis), softmax.merge([so_far, attend(layout.problem(shard, step))])

        last = layout.size - 1
        nothing = softmax.nothing_seen(problem.q.shape, split=not problem.scoring.is_plain)
        shard, so_far = lax.fori_loop(0, last, visit, (layout.shard, nothing))
        result = softmax.merge([so_far, attend(layout.problem(shard, last))])
        out = layout.unstripe(result.out.astype(problem.q.dtype), 1)
        return Result(out, *jax.tree.map(lambda x: layout.unstripe(x, 2), (result.lse, result.entropy)))

    def backward(self, problem: KernelInputs, upstream: Cotangents) -> Gradients:
        """The sums of dk and dv follow their keys one step behind, so they travel while the next kernel runs."""
        layout = _StripedLayout(self.axis, problem)
        upstream = upstream._replace(out=None).folded(lambda x: layout.stripe(x, 1), lambda x: layout.stripe(x, 2))

        @jax.jit  # so that the kernel is traced and lowered once
        def gradients(local: KernelInputs, upstream: Cotangents) -> Gradients:
            return jax.tree.map(lambda x: x.astype(jnp.float32), self.kernel.backward(local, upstream))

        def add_step(sums: Gradients, shard: KVShard, step: Array | int) -> Gradients:
            dk, dv = _pass_on((sums.k, sums.v), self.axis)
            return jax.tree.map(jnp.add, sums._replace(k=dk, v=dv), gradients(layout.problem(shard, step), upstream))

        def visit(step: Array, carry: tuple[KVShard, Gradients]) -> tuple[KVShard, Gradients]:
            shard, sums = carry
            return _pass_on(shard, self.axis), add_step(sums, shard, step)

        last = layout.size - 1
        sums = gradients(layout.problem(layout.shard, 0), upstream)
        shard = _pass_on(layout.shard, self.axis)
        if last > 1:
            shard, sums = lax.fori_loop(1, last, visit, (shard, sums))
        if last > 0:
            sums = add_step(sums, shard, last)
        dq = layout.unstripe(sums.q.astype(problem.q.dtype), 1)
        dk, dv = (layout.return_to_owners(x.astype(problem.q.dtype)) for x in (sums.k, sums.v))
        return Gradients(dq, dk, dv, sums.bias)


def _pass_on[T](tree: T, axis: Any) -> T:
    size = lax.axis_size(axis)
    return lax.ppermute(tree, axis, [(index, (index + 1) % size) for index in range(size)])


class _StripedLayout:
    """If the rows do not divide among the devices, they stay where they are. That is right, but the work is uneven."""

    def __init__(self, axis: Any, problem: KernelInputs) -> None:
        self.axis = axis
        self.size = lax.axis_size(axis)
        self.keys = problem.k.shape[1]
        self.striped = problem.q.shape[1] % self.size == 0 and self.keys % self.size == 0
        per_query = {name: self.stripe(getattr(problem, name), 2) for name in ("start", "end", "query_positions")}
        self.queries = dataclasses.replace(problem, q=self.stripe(problem.q, 1), **per_query)  # type: ignore[arg-type]
        self.shard = KVShard(
            self.stripe(problem.k, 1), self.stripe(problem.v, 1), self.stripe(problem.key_positions, 2)
        )

    def stripe(self, x: Array, row_axis: int) -> Array:
        if not self.striped:
            return x
        stripes = x.reshape(*x.shape[:row_axis], -1, self.size, *x.shape[row_axis + 1 :])
        return lax.all_to_all(stripes, self.axis, row_axis + 1, row_axis, tiled=True).reshape(x.shape)

    def unstripe(self, x: Array, row_axis: int, shift: int = 0) -> Array:
        """Undoes `stripe`, where device i holds the stripe i + `shift`."""
        if not self.striped:
            return x
        stripes = lax.all_to_all(jnp.expand_dims(x, row_axis + 1), self.axis, row_axis, row_axis + 1, tiled=True)
        return (jnp.roll(stripes, shift, row_axis + 1) if shift else stripes).reshape(x.shape)

    def return_to_owners(self, x: Float[Array, "batch keys kv_heads dim"]) -> Float[Array, "batch keys kv_heads dim"]:
        """After the last step, each device has the next one's keys. Unstriping can take them straight from there."""
        return self.unstripe(x, 1, shift=1) if self.striped else _pass_on(x, self.axis)

    def problem(self, shard: KVShard, step: Array | int) -> KernelInputs:
        """With spans that count the keys which are here at that step."""
        owner = (lax.axis_index(self.axis) - step) % self.size
        first, gap = (owner, self.size) if self.striped else (owner * self.keys, 1)
        start, end = (jnp.clip(-((first - x) // gap), 0, self.keys) for x in (self.queries.start, self.queries.end))
        return dataclasses.replace(self.queries, start=start, end=end, **shard._asdict())
