"""From a dot product to a score: the scale, then `score_mod`, then `bias`, then `mask`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, Bool, Float, Int

from attnlab.errors import InputError
from attnlab.kernels import jaxprs
from attnlab.kernels.dropout import Dropout

type ScoreFunction = Callable[[Array, Array, Array, Array], Array]
"""(score, head, query position, key position) -> score, elementwise."""


def static(**options: Any) -> Any:
    """A dataclass field that belongs to a pytree's structure, so that it is a constant under `jit`."""
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreMod:
    """A user's function of scores. The arrays that it closes over are leaves, so that they pass through `jit`."""

    captured: tuple[Array, ...]
    function: ScoreFunction = static()
    jaxpr: core.Jaxpr = static()

    @classmethod
    def trace(cls, function: ScoreFunction) -> "ScoreMod":
        score = jax.ShapeDtypeStruct((), jnp.float32)
        index = jax.ShapeDtypeStruct((), jnp.int32)
        traced = jax.make_jaxpr(function)(score, index, index, index)
        if [aval.shape for aval in traced.out_avals] != [()]:
            raise InputError(f"score_mod must return one score for one score, not {traced.out_avals}.")
        return cls(tuple(traced.consts), function, traced.jaxpr)

    def __call__(self, score: Array, head: Array, query: Array, key: Array) -> Array:
        """The new scores, in float32. The arguments broadcast together."""
        of_scalars = self._evaluate if self.captured else self.function
        return jnp.vectorize(of_scalars)(score, head, query, key).astype(jnp.float32)

    def on_tile(self, scores: Array, head: Array, query: Array, key: Array) -> Array:
        """Calls the function on a whole tile at once. Fused kernels do this, and refuse captured arrays."""
        return jnp.broadcast_to(self.function(scores, head, query, key), scores.shape).astype(jnp.float32)

    def _evaluate(self, *scalars: Array) -> Array:
        """Runs the jaxpr on `captured`.

        JAX's own `eval_jaxpr` would go back to the mesh of the tracing, which is not the one inside a `shard_map`.
        """

        def on_equation(equation: Any, inputs: list[Any]) -> list[Any]:
            primitive = equation.primitive
            results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            return results if primitive.multiple_results else [results]

        [score] = jaxprs.interpret(self.jaxpr, [*self.captured, *scalars], lambda constant: constant, on_equation)
        return score


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RelativeBias:
    """A learned score for each head and distance, in memory that does not grow with the length.

    Column `radius + d` serves a key `d` places before its query. Keys beyond the radius take the end columns.
    """

    values: Float[Array, "#heads 2*radius+1"]

    def index(self, batch: Array, head: Array, query: Array, key: Array) -> tuple[Array, ...]:
        """Where `values` has the entry for each score."""
        radius = self.values.shape[1] // 2
        return _clipped((head, query - key + radius), self.values.shape)


@dataclasses.dataclass(frozen=True)
class _PairTable:
    """An entry for each query and key. Row 0 belongs to the query at position `query_offset`."""

    values: Array
    query_offset: Int[Array, ""] | int

    def index(self, batch: Array, head: Array, query: Array, key: Array) -> tuple[Array, ...]:
        """Where `values` has the entry for each score."""
        return _clipped((batch, head, query - self.query_offset, key), self.values.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PairBias(_PairTable):
    """A number to add to the score of each query and key."""

    values: Float[Array, "#batch #heads #queries #keys"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PairMask(_PairTable):
    """Whether each query may see each key. It can only hide keys that lie in the query's span."""

    values: Bool[Array, "#batch #heads #queries #keys"]


def _clipped(index: tuple[Array, ...], shape: tuple[int, ...]) -> tuple[Array, ...]:
    """The nearest index within the shape. This serves broadcast axes, far distances and padding alike."""
    return tuple(jnp.clip(i, 0, size - 1) for i, size in zip(index, shape, strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """All that lies between a dot product and a weight, apart from the spans and the softmax.

    The methods take the batch row and the head as this device counts them, and the positions of the query and the key.
    These four broadcast against the scores.
    """

    score_mod: ScoreMod | None
    bias: RelativeBias | PairBias | None
    scale: float = static()
    heads: int = static()  # on this device. The kernel inputs of a strided part have a multiple of this many
    first_head: Int[Array, ""] | int = 0  # the global index of this device's first head
    first_batch: Int[Array, ""] | int = 0  # the global index of this device's first batch row
    mask: PairMask | None = None
    dropout: Dropout | None = None

    @property
    def is_plain(self) -> bool:
        """Whether a score is just a positive multiple of its dot product. Dropout acts later, so it does not count."""
        return self.score_mod is None and self.bias is None and self.mask is None and self.scale > 0

    def modify(self, scaled: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
        """The scores, from the scaled dot products. A key that the mask hides scores -inf."""
        scores = self.apply_score_mod(scaled, batch, head, query, key)
        if self.bias is not None:
            scores += self.bias.values[self.bias.index(batch, head, query, key)].astype(jnp.float32)
        if self.mask is not None:
            scores = jnp.where(self.mask.values[self.mask.index(batch, head, query, key)], scores, -jnp.inf)
        return scores

    def apply_score_mod(self, scaled: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
        """The first step of `modify`, and the only one whose slope is not 1."""
        if self.score_mod is None:
            return scaled
        return self.score_mod(scaled, self.first_head + head, query, key)

    def dropout_factor(self, batch: Array, head: Array, query: Array, key: Array, key_row: Array) -> Array | None:
        """What dropout multiplies each weight by, or None without dropout. `key_row` indexes the kernel's `k`."""
        if self.dropout is None:
            return None
        key = key_row if self.dropout.counts_rows else key
        return self.dropout.factor(self.first_batch + batch, self.first_head + head, query, key)
