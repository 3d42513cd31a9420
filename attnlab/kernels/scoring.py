"""From a dot product to a score: scale, then `score_mod`, then `bias`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Float, Int

from attnlab.errors import InputError

type ScoreFunction = Callable[[Array, Array, Array, Array], Array]
"""(score, head, query position, key position) -> score, elementwise."""


def static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreMod:
    """A user's function, with the arrays it closes over drawn out so that kernels can take them as inputs."""

    captured: tuple[Array, ...]
    function: ScoreFunction = static()
    jaxpr: core.Jaxpr = static()

    @classmethod
    def trace(cls, function: ScoreFunction) -> "ScoreMod":
        score, index = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
        traced = jax.make_jaxpr(function)(score, index, index, index)
        if [aval.shape for aval in traced.out_avals] != [()]:
            raise InputError(f"score_mod must return one score for one score, not {traced.out_avals}.")
        return cls(tuple(traced.consts), function, traced.jaxpr)

    def __call__(self, score: Array, head: Array, query: Array, key: Array) -> Array:
        def of_scalars(*scalars: Array) -> Array:
            return _evaluate(self.jaxpr, [*self.captured, *scalars])[0]

        return jnp.vectorize(of_scalars if self.captured else self.function)(score, head, query, key).astype(
            jnp.float32
        )

    def on_tile(self, scores: Array, head: Array, query: Array, key: Array) -> Array:
        """For kernels, which cannot take captured arrays: the function itself, on a whole tile at once."""
        return jnp.broadcast_to(self.function(scores, head, query, key), scores.shape).astype(jnp.float32)


def _evaluate(jaxpr: Any, inputs: list[Array]) -> list[Any]:
    """JAX's own `eval_jaxpr` returns to the mesh of the tracing, which is not the one inside a `shard_map`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: list[Any]) -> list[Any]:
        return [np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, arguments = equation.primitive, read(equation.invars)
        if primitive.name == "jit":
            results: Any = _evaluate(equation.params["jaxpr"], [*equation.params["jaxpr"].consts, *arguments])
        else:
            results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
        values |= zip(equation.outvars, results if primitive.multiple_results else [results], strict=True)
    return read(jaxpr.outvars)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RelativeBias:
    """A learned score for each head and distance, in memory that does not grow with the length.

    Column `radius + d` serves a key `d` places before its query. Keys beyond the radius take the end columns.
    """

    values: Float[Array, "#heads 2*radius+1"]

    def index(self, batch: Array, head: Array, query: Array, key: Array) -> tuple[Array, ...]:
        return head, query - key + self.values.shape[1] // 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PairBias:
    """A score for each query and key."""

    values: Float[Array, "#batch #heads #queries #keys"]
    query_offset: Int[Array, ""] | int

    def index(self, batch: Array, head: Array, query: Array, key: Array) -> tuple[Array, ...]:
        return batch, head, query - self.query_offset, key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    score_mod: ScoreMod | None
    bias: RelativeBias | PairBias | None
    scale: float = static()
    heads: int = static()  # as the caller counts them: a strided part has a multiple of this many
    first_head: Int[Array, ""] | int = 0  # this device's, where heads are sharded

    @property
    def is_plain(self) -> bool:
        return self.score_mod is None and self.bias is None and self.scale > 0

    def bias_index(self, *where: Array) -> tuple[Array, ...]:
        """Clipping serves broadcast axes, far distances and padding alike."""
        assert self.bias is not None
        index = zip(self.bias.index(*where), self.bias.values.shape, strict=True)
        return tuple(jnp.clip(i, 0, size - 1) for i, size in index)

    def modify(self, scaled: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
        """Applies `score_mod` and `bias` to scaled dot products. The indices broadcast against them."""
        if self.score_mod is not None:
            scaled = self.score_mod(scaled, self.first_head + head, query, key)
        if self.bias is not None:
            scaled += self.bias.values[self.bias_index(batch, head, query, key)].astype(jnp.float32)
        return scaled
