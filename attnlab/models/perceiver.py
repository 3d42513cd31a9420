"""Perceivers: one layer reads the whole input, and the others work on a few latents."""

import dataclasses
from typing import cast

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnlab.attention.attend import Stats
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.layers import norm, vectors
from attnlab.models.transformer import Output, Transformer, numbered
from attnlab.models.variants import Perceiver


class PerceiverAR(Transformer):
    """The last positions are the latents. They attend causally to the whole input, and alone have outputs."""

    def transform(
        self, x: Array, context: Context, key: PRNGKeyArray | None, *, first_latent: int | None = None
    ) -> Output:
        length, count = x.shape[1], cast(Perceiver, self.config.attention).latents
        first = max(length - count, 0) if first_latent is None else first_latent
        if not max(length - count, 0) <= first < length:
            raise InputError(f"first_latent {first} leaves {length - first} of {length} positions; 1 to {count} fit.")
        x = self.enter(self.add_positions, x, context, key)
        positions = context.positions[:, first:]
        source = self.stack.blocks[0].norms[0](x) if self.config.norm_first else x
        reading = dataclasses.replace(context, query_positions=positions, source=source)
        segment_ids = None if context.segment_ids is None else context.segment_ids[:, first:]
        among_latents = context.over(segment_ids, positions)
        x, read = self.stack.run(range(1), x[:, first:], reading, key=key)
        x, rest = self.stack.run(range(1, self.config.layers), x, among_latents, key=key)
        return Output(self.stack.finish(x), numbered("layer_{}", read + rest))


class PerceiverIO(Transformer):
    """Learned latents read the input in the first layer; in the last, the embedded input reads the latents.

    Each document has its own latents. For RoPE, they lie evenly along `Model.max_length`.
    """

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.latents = vectors(config, cast(Perceiver, config.attention).latents, rngs)
        self.input_norm, self.latent_norm = norm(config, rngs), norm(config, rngs)

    def encode(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch latents width"]:
        """The latents of one document a row, without the layer that writes outputs."""
        context = Context.of(tokens.shape[-1], None)
        x = self.enter(self.add_positions, self.vocabulary.embed(tokens), context, None)
        return self._think(x, context, 1, None)[0]

    def transform(self, x: Array, context: Context, key: PRNGKeyArray | None) -> Output:
        x = self.enter(self.add_positions, x, context, key)
        slots, count, validity = context.document_slots(self.config.max_documents)
        context = dataclasses.replace(context, segment_ids=slots)
        latents, among_latents, stats = self._think(x, context, count, key)
        last = range(self.config.layers - 1, self.config.layers)
        x, written = self.stack.run(last, x, context.reading(among_latents, latents), key=key)
        return Output(self.stack.finish(x) * validity.astype(x.dtype), numbered("layer_{}", stats + written))

    def _think(
        self, x: Array, context: Context, slots: int, key: PRNGKeyArray | None
    ) -> tuple[Array, Context, list[Stats]]:
        count = self.latents.shape[0]
        latents = jnp.tile(self.latents[...].astype(x.dtype), (len(x), slots, 1))
        places = (jnp.arange(count) + 0.5) * (self.config.max_length / count)
        positions, segment_ids = jnp.tile(places.astype(int), (1, slots)), None
        if context.segment_ids is not None:
            slot = jnp.repeat(jnp.arange(slots) + 1, count)
            segment_ids = jnp.where(slot <= context.segment_ids.max(axis=1, keepdims=True), slot, 0)
        among_latents = context.over(segment_ids, positions)
        latents, read = self.stack.run(range(1), latents, among_latents.reading(context, self.input_norm(x)), key=key)
        latents, rest = self.stack.run(range(1, self.config.layers - 1), latents, among_latents, key=key)
        return self.latent_norm(latents), among_latents, read + rest
