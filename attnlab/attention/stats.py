"""The statistics that attention returns beside its output."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attnlab.attention.backends import Backend
from attnlab.attention.inputs import AttentionInputs
from attnlab.kernels.interface import Lse, Result, SplitLse


class Stats(NamedTuple):
    """A description of each query's softmax, before any dropout. It is computed in the same pass as the output.

    A learned sink (`sink_logits`) counts as one more key in every field but `max_logit`.

    Attributes:
        entropy: the entropy of the weights, in bits. It has a gradient.
        lse: the log-sum-exp of the logits, in base 2. It has a gradient.
        visible: how many keys the query sees. If a mask differs between heads, it is the most that any head sees.
        observed: in a model, what its probe returned.
        backend: in a model, the backend that ran.
        lse_remainder: with a bias or a score_mod, what `lse` lost when it was rounded to float32. For logits near
            -1e9, that is the whole logarithm of the softmax's sum.
        max_logit: the largest logit of a key, as the softmax receives it, or -inf if the query sees no key. It has no
            gradient. cuDNN does not give it.
        visible_by_head: each head's `visible`, if the mask has an axis of heads.
    """

    entropy: Float[Array, "batch heads queries"]
    lse: Float[Array, "batch heads queries"]
    visible: Int[Array, "batch queries"]
    observed: Any = None
    backend: Backend | None = None
    lse_remainder: Float[Array, "batch heads queries"] | None = None
    max_logit: Float[Array, "batch heads queries"] | None = None
    visible_by_head: Int[Array, "batch heads queries"] | None = None

    @classmethod
    def of(cls, result: Result, inputs: AttentionInputs) -> "Stats":
        """The statistics in the `result` of attention on these `inputs`."""
        lse, remainder = SplitLse.parts_of(result.lse)
        visible = inputs.visible_by_head()
        return cls(
            entropy=result.entropy,
            lse=lse,
            visible=visible.max(axis=1),
            lse_remainder=jax.lax.stop_gradient(remainder),
            max_logit=jax.lax.stop_gradient(result.max_logit),
            visible_by_head=visible if visible.shape[1] > 1 else None,
        )

    @property
    def exact_lse(self) -> Lse:
        """`lse` together with its remainder, as a pytree from which the weights can be recomputed."""
        return self.lse if self.lse_remainder is None else SplitLse(self.lse, self.lse_remainder)

    @property
    def key_counts(self) -> Int[Array, "batch #heads queries"]:
        """How many keys each query sees, in a shape that broadcasts against `entropy`."""
        return self.visible[:, None] if self.visible_by_head is None else self.visible_by_head

    @property
    def entropy_share(self) -> Float[Array, "batch heads queries"]:
        """The entropy as a fraction of its maximum, log2(visible). It is 0 where a query has no choice of keys."""
        return self.entropy / jnp.log2(jnp.maximum(self.key_counts, 2))
