"""A kernel whose keys lie on several devices. They go round a ring, and each device merges what it finds.

Rows are first dealt out like cards, row i to device i % n. Every device then has queries and keys from all over the
sequence, so that causal work is even at every step, whatever the documents.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.problem import Gradients, Kernel, Problem, Result, Upstream


class Held(NamedTuple):
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads dim"]
    key_positions: Int[Array, "batch groups keys"]


@dataclasses.dataclass(frozen=True)
class Ring:
    """A problem has this device's queries and keys, and spans that count the keys of all devices."""

    kernel: Kernel
    axis: Any

    def forward(self, problem: Problem, entropy: bool) -> Result:
        deal = _Deal(self.axis, problem)

        def visit(carry: tuple[Held, Result], step: Array) -> tuple[tuple[Held, Result], None]:
            held, so_far = carry
            result = softmax.merge([so_far, self.kernel.forward(deal.problem(held, step), entropy)])
            return (self._pass_on(held), result), None

        (_, result), _ = lax.scan(visit, (deal.held, softmax.nothing_seen(problem.q.shape)), jnp.arange(deal.size))
        out = deal.undo(result.out.astype(problem.q.dtype), 1)
        return Result(out, deal.undo(result.lse, 2), deal.undo(result.entropy, 2))

    def backward(self, problem: Problem, upstream: Upstream) -> Gradients:
        deal, bias = _Deal(self.axis, problem), problem.scoring.bias
        upstream = Upstream(deal(upstream.d_out, 1), deal(upstream.lse, 2), deal(upstream.delta, 2))

        def visit(carry: tuple[Held, Gradients], step: Array) -> tuple[tuple[Held, Gradients], None]:
            held, sums = carry
            sums = jax.tree.map(jnp.add, sums, self.kernel.backward(deal.problem(held, step), upstream))
            dk, dv = self._pass_on((sums.k, sums.v))  # they follow their keys, and are home after a whole turn
            return (self._pass_on(held), sums._replace(k=dk, v=dv)), None

        inputs = Gradients(problem.q, problem.k, problem.v, None if bias is None else bias.values)
        zeros = jax.tree.map(lambda x: upstream.zeros(x.shape), inputs)
        (_, sums), _ = lax.scan(visit, (deal.held, zeros), jnp.arange(deal.size))
        dq, dk, dv = (deal.undo(x.astype(problem.q.dtype), 1) for x in (sums.q, sums.k, sums.v))
        return Gradients(dq, dk, dv, sums.bias)

    def _pass_on[T](self, tree: T) -> T:
        size = lax.axis_size(self.axis)
        return lax.ppermute(tree, self.axis, [(index, (index + 1) % size) for index in range(size)])


class _Deal:
    """Rows that do not divide among the devices stay where they are, which is right but uneven."""

    def __init__(self, axis: Any, problem: Problem) -> None:
        self.axis, self.size, self.keys = axis, lax.axis_size(axis), problem.k.shape[1]
        self.dealt = problem.q.shape[1] % self.size == 0 and self.keys % self.size == 0
        per_query = {name: self(getattr(problem, name), 2) for name in ("start", "end", "query_positions")}
        self.queries = dataclasses.replace(problem, q=self(problem.q, 1), **per_query)  # type: ignore[arg-type]
        self.held = Held(self(problem.k, 1), self(problem.v, 1), self(problem.key_positions, 2))

    def __call__(self, x: Array, rows: int) -> Array:
        if not self.dealt:
            return x
        hands = x.reshape(*x.shape[:rows], -1, self.size, *x.shape[rows + 1 :])
        return lax.all_to_all(hands, self.axis, rows + 1, rows, tiled=True).reshape(x.shape)

    def undo(self, x: Array, rows: int) -> Array:
        if not self.dealt:
            return x
        return lax.all_to_all(jnp.expand_dims(x, rows + 1), self.axis, rows, rows + 1, tiled=True).reshape(x.shape)

    def problem(self, held: Held, step: Array) -> Problem:
        """With spans that count the keys which are here at that step."""
        owner = (lax.axis_index(self.axis) - step) % self.size
        first, gap = (owner, self.size) if self.dealt else (owner * self.keys, 1)
        start, end = (jnp.clip(-((first - x) // gap), 0, self.keys) for x in (self.queries.start, self.queries.end))
        return dataclasses.replace(self.queries, start=start, end=end, **held._asdict())
