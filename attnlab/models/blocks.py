"""The transformer block."""

import dataclasses
from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from attnlab.attention.patterns import Full
from attnlab.models.attention import Attention
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.layers import Mlp, dropout, norm, subkey
from attnlab.models.mixers.calling import Report, call_mixer
from attnlab.models.positions import NoPositions
from attnlab.sharding.placement import shard_activations

type Activations = Float[Array, "batch length width"]

_MIXER_KEY = 3  # the random keys 0 to 2 are those of the sublayers' dropout


class BlockReports(NamedTuple):
    mixer: Report
    cross_attention: Report | None = None


class Block(nnx.Module):
    """A token mixer, then cross-attention in an encoder-decoder, then an MLP. Each has a norm and a residual sum."""

    def __init__(self, config: Model, mixer: nnx.Module, *, rngs: nnx.Rngs) -> None:
        has_cross_attention = config.shape == "encoder_decoder"
        self.config = config
        self.attention = mixer  # checkpoints know the mixer by this name, whatever its kind
        if has_cross_attention:
            # The source and the target share no axis, so positions play no part.
            self.cross_attention = Attention(dataclasses.replace(config, positions=NoPositions()), Full(), rngs=rngs)
        self.mlp = Mlp(config, rngs=rngs)
        self.norms = nnx.List([norm(config, rngs) for _ in range(3 if has_cross_attention else 2)])

    def __call__(
        self, x: Activations, context: Context, cross_context: Context | None, key: PRNGKeyArray | None
    ) -> tuple[Activations, BlockReports]:
        context = dataclasses.replace(context, key=subkey(key, _MIXER_KEY))
        update, report = call_mixer(self.attention, self.sublayer_input(0, x), context)
        x = self._add_residual(0, x, update, key)

        cross_report = None
        if cross_context is not None:
            update, cross_report = call_mixer(self.cross_attention, self.sublayer_input(1, x), cross_context)
            x = self._add_residual(1, x, update, key)

        last = len(self.norms) - 1
        update = self.mlp(self.sublayer_input(last, x))
        x = self._add_residual(last, x, update, key)
        return x, BlockReports(report, cross_report)

    def sublayer_input(self, sublayer: int, x: Activations) -> Activations:
        """The residual stream as that sublayer reads it, which with pre-norm is normalised."""
        return shard_activations(self.norms[sublayer](x) if self.config.norm_first else x)

    def _add_residual(self, sublayer: int, x: Activations, update: Activations, key: PRNGKeyArray | None) -> Array:
        """The residual stream after that sublayer, which with post-norm is normalised."""
        update = dropout(shard_activations(update), self.config.dropout, subkey(key, sublayer))
        x = shard_activations(x + update.astype(x.dtype))
        return x if self.config.norm_first else self.norms[sublayer](x)
