"""Terms that are added to the training loss: the seam, an entropy regulariser and a z-loss."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention.stats import Stats
from attnlab.checking import check_types
from attnlab.errors import InputError
from attnlab.evaluation.heads import sum_heads
from attnlab.models.config import Model
from attnlab.models.transformer import Output
from attnlab.plugins import Plugin


class LossInputs(NamedTuple):
    """What a loss term sees of one microbatch."""

    output: Output
    targets: Int[Array, "batch outputs"]
    scored: Bool[Array, "batch outputs"]  # the targets that the cross-entropy counts
    lse: Float[Array, "batch outputs"]  # the log-sum-exp of the vocabulary logits, in nats
    step: Int[Array, ""]  # counted from 0
    config: Model


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossTerm(Plugin):
    """A term of the training loss. Subclass it, define `__call__`, and list an instance in `Training.loss_terms`."""

    weight: float = 1.0

    # Unset this if the term does not read `output.stats`. cuDNN, which has no entropy for each query, may then serve.
    reads_stats: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_types(self)
        kind = type(self)
        if not math.isfinite(self.weight):
            raise InputError(f"{kind.__name__}.weight must be finite, not {self.weight}.")
        default = kind.__dataclass_fields__["weight"].default
        # A plain class attribute would be overwritten, without notice, by the default of the inherited field.
        if default is not dataclasses.MISSING and kind.weight != default:
            raise InputError(f"{kind.__name__} must be a dataclass, with `weight: float = {kind.weight}`.")

    def __call__(self, inputs: LossInputs) -> Array | tuple[Array, Array]:
        """The term before weighting, in one of three forms.

        An array `[batch, outputs]` is averaged over the scored targets. A pair `(total, count)` stands for their
        quotient. A scalar is taken as it is, and microbatches count in proportion to their scored targets.
        """
        raise InputError(f"{type(self).__name__} must define __call__(inputs).")

    def weight_at(self, step: Int[Array, ""]) -> Float[Array, ""] | float:
        """The weight at a step, which is traced. Override this to anneal the term."""
        return self.weight


@dataclasses.dataclass(frozen=True, kw_only=True)
class LseTerm(LossTerm):
    """A term that is a function of each target's log-sum-exp alone. Subclass it, and define `of_lse`.

    Its gradient folds into the cross-entropy's, so it needs no second pass over the vocabulary.
    """

    reads_stats: ClassVar[bool] = False

    def of_lse(self, lse: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        """Applied to each element on its own. The result is averaged over the scored targets."""
        raise InputError(f"{type(self).__name__} must define of_lse(lse).")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ZLoss(LseTerm):
    """PaLM's z-loss, (log Z)², which keeps the softmax's normaliser Z near 1 (Chowdhery et al., 2022)."""

    weight: float = 1e-4

    def of_lse(self, lse: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        return lse**2


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntropyLoss(LossTerm):
    """The attention entropy H in bits, or (H - target)², averaged over all layers, heads and queries.

    Without a target, a positive weight sharpens attention and a negative weight spreads it.
    """

    weight: float = 0.01
    target: float | None = None  # in bits

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target is not None and not 0 <= self.target < math.inf:
            raise InputError(f"EntropyLoss.target must be a finite number of bits, at least 0, not {self.target}.")

    def __call__(self, inputs: LossInputs) -> tuple[Array, Array]:
        if not inputs.output.stats:
            raise InputError("EntropyLoss needs attention statistics, and no layer of this model returns any.")
        stats: Mapping[str, Stats] = inputs.output.stats
        if self.target is not None:
            stats = {name: each._replace(entropy=(each.entropy - self.target) ** 2) for name, each in stats.items()}
        total = count = jnp.zeros(())
        for group in sum_heads(inputs.config, stats, inputs.scored).stacked:  # the queries whose entropy is logged
            total += group.totals["entropy_bits"].sum()
            count += group.counts["entropy_bits"].sum(dtype=jnp.float32)
        return total, count
