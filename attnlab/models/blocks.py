"""Transformer blocks, and a stack of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from attnlab.attention.attend import Stats
from attnlab.attention.merged import SAVED
from attnlab.attention.patterns import Full
from attnlab.models.attention import Attention
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.layers import Mlp, dropout, norm, subkey
from attnlab.models.linformer import LinformerAttention
from attnlab.models.positions import NoPositions
from attnlab.models.variants import Linformer
from attnlab.sharding.placement import shard_activations


class Block(nnx.Module):
    """Attention, then cross-attention in an encoder-decoder, then an MLP, each with a residual sum and a norm."""

    def __init__(self, config: Model, attention: Any, *, rngs: nnx.Rngs) -> None:
        crosses = config.shape == "encoder_decoder"
        self.config, self.attention = config, attention
        without_positions = dataclasses.replace(config, positions=NoPositions())  # the sequences share no axis
        self.cross_attention = Attention(without_positions, Full(), rngs=rngs) if crosses else None
        self.mlp = Mlp(config, rngs=rngs)
        self.norms = nnx.List([norm(config, rngs) for _ in range(2 + crosses)])

    def __call__(
        self, x: Float[Array, "batch length width"], contexts: Sequence[Context], key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "batch length width"], list[Stats]]:
        def enter(index: int, x: Array) -> Array:
            return shard_activations(self.norms[index](x) if self.config.norm_first else x)

        def leave(index: int, x: Array, update: Array) -> Array:
            x = shard_activations(
                x + dropout(shard_activations(update), self.config.dropout, subkey(key, index)).astype(x.dtype)
            )
            return x if self.config.norm_first else self.norms[index](x)

        statistics = []
        for index, context in enumerate(contexts):
            layer: Any = self.cross_attention if index else self.attention
            update, stats = layer(enter(index, x), context)
            x = leave(index, x, update)
            statistics.append(stats)
        last = len(self.norms) - 1
        return leave(last, x, self.mlp(enter(last, x))), statistics


class Stack(nnx.Module):
    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        self.config, self.blocks = config, nnx.List[Block]()
        for index in range(config.layers):
            # A stream for each layer's attention, so that variants with more weights start alike in all others.
            own = nnx.Rngs(rngs.params())
            attention = _build_attention(config.layer(index), own, [block.attention for block in self.blocks])
            self.blocks.append(Block(config.layer(index), attention, rngs=rngs))
        self.final_norm = norm(config, rngs) if config.norm_first else None

    def __call__(
        self, x: Float[Array, "batch length width"], *contexts: Context, key: PRNGKeyArray | None
    ) -> tuple[Array, list[Stats]]:
        x, statistics = self.run(range(self.config.layers), x, *contexts, key=key)
        return self.finish(x), statistics

    def run(self, layers: range, x: Array, *contexts: Context, key: PRNGKeyArray | None) -> tuple[Array, list[Stats]]:
        call, statistics = Block.__call__, []
        if self.config.remat and contexts[0].cache is None:
            # Attention's output is small, and at long contexts by far the dearest to make again.
            saved = () if self.config.remat == "full" else (SAVED,)
            call = jax.checkpoint(_in_turn, policy=jax.checkpoint_policies.save_only_these_names(*saved))
        for index in layers:
            x, stats = call(self.blocks[index], x, [each.of_layer(index) for each in contexts], subkey(key, index))
            statistics += stats
        return x, statistics

    def finish(self, x: Array) -> Array:
        return x if self.final_norm is None else self.final_norm(x)


def _in_turn(block: Block, x: Array, *arguments: Any) -> tuple[Array, list[Stats]]:
    """XLA would put off the weights' gradients until all blocks are done, and hold every block's activations."""
    block, x = jax.lax.optimization_barrier((block, x))
    return block(x, *arguments)


def _build_attention(config: Model, rngs: nnx.Rngs, earlier: Sequence[nnx.Module]) -> nnx.Module:
    spec: Any = config.attention
    if isinstance(spec, Linformer):
        return LinformerAttention(config, spec, rngs=rngs, earlier=earlier)
    if not callable(spec):
        return Attention(config, spec, rngs=rngs)
    layer = spec(config, rngs=rngs)
    # Flax counts a bare array as state unless it is traced, as it is whenever training builds a model.
    for _, module in nnx.iter_modules(layer):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(module, name, nnx.data(value))
    return layer
