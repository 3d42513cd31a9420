"""What a kernel is given and what it returns."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.kernels.scoring import Scoring


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelInputs:
    """One span attention. The heads form `groups` equal runs, each with its own spans and positions."""

    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads dim"]
    start: Int[Array, "batch groups queries"]
    end: Int[Array, "batch groups queries"]
    query_positions: Int[Array, "batch groups queries"]
    key_positions: Int[Array, "batch groups keys"]
    scoring: Scoring
    reach: int | None = dataclasses.field(default=None, metadata={"static": True})  # a hint: the longest span

    def padded(self, queries: int, keys: int, dim: int = 1) -> "KernelInputs":
        """The same problem with each size raised to a multiple. Added queries see nothing; added keys go unseen."""
        return dataclasses.replace(
            self,
            q=pad_to_multiples(self.q, 1, queries, 1, dim),
            k=pad_to_multiples(self.k, 1, keys, 1, dim),
            v=pad_to_multiples(self.v, 1, keys, 1, dim),
            start=pad_to_multiples(self.start, 1, 1, queries),
            end=pad_to_multiples(self.end, 1, 1, queries),
            query_positions=pad_to_multiples(self.query_positions, 1, 1, queries),
            key_positions=pad_to_multiples(self.key_positions, 1, 1, keys),
        )


class SplitLse(NamedTuple):
    """A log-sum-exp as the sum of two floats, for scores that are not plain.

    A bias or a score_mod may add -1e9 to all of a query's scores. A float32 of that size has no room for the logarithm
    of the softmax's sum, without which weights can be neither merged nor recomputed.
    """

    rounded: Float[Array, "*queries"]
    remainder: Float[Array, "*queries"]  # what the rounding lost. It has no gradient

    @classmethod
    def parts_of(cls, lse: "Lse") -> tuple[Array, Array | None]:
        """The rounded value, and the remainder if there is one."""
        return lse if isinstance(lse, cls) else (lse, None)


type Lse = Any  # an array with a value for each query, or a SplitLse of two such arrays


class Result(NamedTuple):
    out: Float[Array, "batch queries heads dim"]
    lse: Lse  # log2 of the softmax's sum. A kernel splits it unless the scores are plain
    entropy: Float[Array, "batch heads queries"]  # bits

    @classmethod
    def of_leaves(cls, out: Array, statistics: Sequence[Array]) -> "Result":
        """From a fused kernel's outputs: the one or two parts of the log-sum-exp, and then the entropy."""
        *lse, entropy = statistics
        return cls(out, lse[0] if len(lse) == 1 else SplitLse(*lse), entropy)


class Cotangents(NamedTuple):
    """What a backward pass needs from the whole pattern, of which its problem may be one part."""

    d_out: Float[Array, "batch queries heads dim"]
    lse: Float[Array, "batch heads queries"]
    delta: Float[Array, "batch heads queries"]  # the terms of the score gradient that all of a query's keys share
    out: Float[Array, "batch queries heads dim"] | None = None  # for cuDNN, which works out `delta` by itself
    d_entropy: Float[Array, "batch heads queries"] | None = None  # None unless the entropy is differentiated

    @property
    def per_query(self) -> tuple[Float[Array, "batch heads queries"], ...]:
        """The log-sum-exp, and then the last arguments of `softmax.score_gradient`."""
        return (self.lse, self.delta) if self.d_entropy is None else (self.lse, self.delta, self.d_entropy)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        """To sum gradients in. They seem to depend on `delta`, or XLA would make every layer's at once."""
        return jnp.full(shape, self.delta[0, 0, 0] == jnp.inf, jnp.float32)

    def folded(self, like_queries: Callable[[Array], Array], like_lse: Callable[[Array], Array]) -> "Cotangents":
        """With each array rearranged by the function for its shape."""
        lse, delta, d_entropy = jax.tree.map(like_lse, (self.lse, self.delta, self.d_entropy))
        out, d_out = jax.tree.map(like_queries, (self.out, self.d_out))
        return Cotangents(d_out, lse, delta, out, d_entropy)

    def padded(self, queries: int, dim: int = 1) -> "Cotangents":
        """For our own kernels, which do not read `out`."""
        return self._replace(out=None).folded(
            lambda x: pad_to_multiples(x, 1, queries, 1, dim), lambda x: pad_to_multiples(x, 1, 1, queries)
        )


class Gradients(NamedTuple):
    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads dim"]
    bias: Array | None = None


class Kernel(Protocol):
    def forward(self, problem: KernelInputs, entropy: bool) -> Result: ...

    def backward(self, problem: KernelInputs, upstream: Cotangents) -> Gradients: ...


def pad_to_multiples(x: Array, *multiples: int) -> Array:
    """Appends zeros until each leading axis is a multiple of its number."""
    padding = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=False)]
    if not any(after for _, after in padding):
        return x
    return jnp.pad(x, padding + [(0, 0)] * (x.ndim - len(padding)))


def crop_like(x: Array, like: Array) -> Array:
    """Undoes `pad_to_multiples`."""
    return x[tuple(slice(size) for size in like.shape)]
