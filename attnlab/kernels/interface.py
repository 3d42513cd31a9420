"""What a kernel is given and what it returns."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.kernels.scoring import Scoring, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelInputs:
    """The arguments of one span attention, in which query i sees the keys start[i] <= j < end[i].

    The heads form `groups` equal runs, and each group has its own spans and positions. A strided pattern has one group
    for each remainder, and any other has a single group. Positions are read only by the scoring.
    """

    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads value_dim"]
    start: Int[Array, "batch groups queries"]
    end: Int[Array, "batch groups queries"]
    query_positions: Int[Array, "batch groups queries"]
    key_positions: Int[Array, "batch groups keys"]
    scoring: Scoring
    reach: int | None = static(default=None)  # the length of the longest span, if known. Block sizes follow it

    @property
    def out_shape(self) -> tuple[int, ...]:
        """[batch, queries, heads, value_dim]."""
        return (*self.q.shape[:3], self.v.shape[3])

    def padded(self, queries: int, keys: int, dim: int = 1, value_dim: int | None = None) -> "KernelInputs":
        """The same inputs with each size raised to a multiple of its argument. `value_dim` defaults to `dim`.

        The added queries have empty spans, and the added keys lie in no span.
        """
        return dataclasses.replace(
            self,
            q=pad_to_multiples(self.q, 1, queries, 1, dim),
            k=pad_to_multiples(self.k, 1, keys, 1, dim),
            v=pad_to_multiples(self.v, 1, keys, 1, value_dim or dim),
            start=pad_to_multiples(self.start, 1, 1, queries),
            end=pad_to_multiples(self.end, 1, 1, queries),
            query_positions=pad_to_multiples(self.query_positions, 1, 1, queries),
            key_positions=pad_to_multiples(self.key_positions, 1, 1, keys),
        )


class SplitLse(NamedTuple):
    """A log-sum-exp as the sum of two floats, for scores that are not plain.

    A bias or a score_mod may add -1e9 to all of a query's scores. A float32 of that size is too coarse to hold the
    logarithm of the softmax's sum as well, and without that, weights can be neither merged nor recomputed.
    """

    rounded: Float[Array, "*queries"]
    remainder: Float[Array, "*queries"]  # what the rounding lost. It has no gradient

    @classmethod
    def parts_of(cls, lse: "Lse") -> tuple[Array, Array | None]:
        """The rounded value, and the remainder if there is one."""
        return lse if isinstance(lse, cls) else (lse, None)


type Lse = Any  # an array with a value for each query, or a SplitLse of two such arrays


class Result(NamedTuple):
    """The output of attention, and the statistics of each query's softmax before any dropout.

    Inside a kernel the fields have the leading axes of a tile in place of those shown here.
    """

    out: Float[Array, "batch queries heads value_dim"]
    lse: Lse  # log2 of the softmax's sum. A kernel splits it unless the scores are plain
    entropy: Float[Array, "batch heads queries"]  # in bits. It is meaningless unless statistics were asked for
    # The largest logit in natural units, or -inf for a query that sees no key. It has no gradient. It is None from
    # cuDNN, and from a kernel's `forward` without `with_stats`.
    max_logit: Float[Array, "batch heads queries"] | None = None

    @property
    def statistics(self) -> list[Array]:
        """The arrays that hold one value for each query, in the order in which a fused kernel stores them."""
        return jax.tree.leaves((self.lse, self.entropy, self.max_logit))

    @staticmethod
    def count_statistics(split: bool, with_stats: bool) -> int:
        """How many arrays `statistics` has: one or two for the log-sum-exp, the entropy, and the largest logit."""
        return (2 if split else 1) + 1 + (1 if with_stats else 0)

    @classmethod
    def of_statistics(cls, out: Array, statistics: Sequence[Array], split: bool) -> "Result":
        """The inverse of `statistics`."""
        if split:
            rounded, remainder, *others = statistics
            return cls(out, SplitLse(rounded, remainder), *others)
        return cls(out, *statistics)

    def cropped_to(self, inputs: KernelInputs) -> "Result":
        """Undoes `KernelInputs.padded`."""
        queries = inputs.q.shape[1]
        return self.map(lambda out: crop(out, inputs.out_shape), lambda x: x[..., :queries])

    def map(self, like_out: Callable[[Array], Array], like_lse: Callable[[Array], Array]) -> "Result":
        """Applies `like_out` to the output, and `like_lse` to each array of statistics."""
        return Result(like_out(self.out), *jax.tree.map(like_lse, (self.lse, self.entropy, self.max_logit)))


class Cotangents(NamedTuple):
    """What a kernel's backward pass needs from the whole pattern, of which its inputs may be only one part."""

    d_out: Float[Array, "batch queries heads value_dim"]
    lse: Float[Array, "batch heads queries"]
    delta: Float[Array, "batch heads queries"]  # the terms of the score gradient that are equal for all keys
    out: Float[Array, "batch queries heads value_dim"] | None = None  # for cuDNN, which computes `delta` by itself
    d_entropy: Float[Array, "batch heads queries"] | None = None  # None unless the entropy is differentiated

    @property
    def per_query(self) -> tuple[Float[Array, "batch heads queries"], ...]:
        """The log-sum-exp, `delta`, and the entropy's cotangent if there is one."""
        if self.d_entropy is None:
            return self.lse, self.delta
        return self.lse, self.delta, self.d_entropy

    def accumulator(self, shape: tuple[int, ...]) -> Array:
        """A zeroed gradient accumulator, in float32.

        The fake dependence on `delta` stops XLA from allocating every layer's buffer at the start of the step.
        """
        return jnp.full(shape, self.delta[0, 0, 0] == jnp.inf, jnp.float32)

    def folded(self, like_queries: Callable[[Array], Array], like_lse: Callable[[Array], Array]) -> "Cotangents":
        """Applies `like_queries` to `out` and `d_out`, and `like_lse` to the arrays with one value for each query."""
        lse, delta, d_entropy = jax.tree.map(like_lse, (self.lse, self.delta, self.d_entropy))
        out, d_out = jax.tree.map(like_queries, (self.out, self.d_out))
        return Cotangents(d_out, lse, delta, out, d_entropy)

    def padded(self, queries: int, value_dim: int = 1) -> "Cotangents":
        """The cotangents that match `KernelInputs.padded`. They lack `out`, which our own kernels do not read."""
        return self._replace(out=None).folded(
            lambda x: pad_to_multiples(x, 1, queries, 1, value_dim),
            lambda x: pad_to_multiples(x, 1, 1, queries),
        )


class Gradients(NamedTuple):
    """The gradients of a kernel's inputs. `bias` is that of the bias's values."""

    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads value_dim"]
    bias: Array | None = None

    def cropped_to(self, inputs: KernelInputs) -> "Gradients":
        """Undoes `KernelInputs.padded`."""
        return self._replace(
            q=crop(self.q, inputs.q.shape),
            k=crop(self.k, inputs.k.shape),
            v=crop(self.v, inputs.v.shape),
        )


class Kernel(Protocol):
    """A forward and a backward pass of span attention. A module with these two functions is a kernel too."""

    def forward(self, inputs: KernelInputs, with_stats: bool) -> Result:
        """The output and the log-sum-exp. With `with_stats`, also the entropy and the largest logit."""

    def backward(self, inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
        """The gradients, from weights that are recomputed from the log-sum-exp."""


def pad_to_multiples(x: Array, *multiples: int) -> Array:
    """Appends zeros until each leading axis is a multiple of its number."""
    padding = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=False)]
    if not any(after for _, after in padding):
        return x
    return jnp.pad(x, padding + [(0, 0)] * (x.ndim - len(padding)))


def crop(x: Array, shape: Sequence[int]) -> Array:
    """Undoes `pad_to_multiples`."""
    return x[tuple(slice(size) for size in shape)]
