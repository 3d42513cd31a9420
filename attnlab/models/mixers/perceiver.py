"""Perceivers: one layer reads the whole input, and the others work on a few latents."""

import dataclasses
import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnlab.attention.cache.layers import CacheSpec
from attnlab.checking import check_types
from attnlab.errors import InputError, require_at_least
from attnlab.models.blocks import Activations, BlockReports
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.initializers import embedding_table
from attnlab.models.layers import norm
from attnlab.models.mixers.base import ModelSpec, Traits
from attnlab.models.sites import Site
from attnlab.models.transformer import Output, Transformer


@dataclasses.dataclass(frozen=True)
class Perceiver(ModelSpec):
    """Perceiver AR in a decoder (Hawthorne et al. 2022), and Perceiver IO in an encoder (Jaegle et al. 2021)."""

    latents: int

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "latents")

    def traits(self, config: Model) -> Traits:
        if config.shape == "decoder":
            return Traits(latents=self.latents, max_outputs=self.latents)
        if config.shape == "encoder_decoder":
            raise InputError("Perceiver serves a decoder or an encoder, not an encoder-decoder.")
        if config.layers < 2:
            raise InputError(
                "Perceiver IO needs Model.layers of 2 or more: one reads the input and one writes the output."
            )
        return Traits(latents=self.latents, has_distances=False, limits_documents=True)

    def build(self, config: Model, *, rngs: nnx.Rngs) -> Transformer:
        kind = PerceiverAR if config.shape == "decoder" else PerceiverIO
        return kind(config, rngs=rngs)


class PerceiverAR(Transformer):
    """The last positions are the latents. They attend causally to the whole input, and only they have outputs."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.stack.sections = (range(1), range(1, config.layers))

    def transform(
        self, x: Activations, context: Context, key: PRNGKeyArray | None, *, first_latent: int | None = None
    ) -> Output:
        length = x.shape[1]
        max_latents = self.config.traits.latents
        earliest = max(length - max_latents, 0)
        first = earliest if first_latent is None else first_latent
        if not earliest <= first < length:
            raise InputError(
                f"first_latent {first} leaves {length - first} of {length} positions; 1 to {max_latents} fit."
            )
        x = self.with_positions(self.add_positions, x, context, key)
        latent_positions = context.positions[:, first:]
        latent_segment_ids = None if context.segment_ids is None else context.segment_ids[:, first:]

        source = self.stack.blocks[0].sublayer_input(0, x)
        to_input = dataclasses.replace(context, query_positions=latent_positions, source=source)
        latents, first_reports = self.stack.run(range(1), x[:, first:], to_input, key=key)

        among_latents = context.among(latent_segment_ids, latent_positions)
        latents, reports = self.stack.run(range(1, self.config.layers), latents, among_latents, key=key)
        return self.output(self.stack.finish(latents), first_reports + reports)

    def sites(self) -> dict[str, Site]:
        return {
            name: dataclasses.replace(site, queries="latents", keys="latents" if index else "tokens")
            for index, (name, site) in enumerate(super().sites().items())
        }

    @property
    def prompt_outputs(self) -> int:
        """A prompt takes half of the latents."""
        return min(math.ceil(self.config.traits.latents / 2), self.config.max_length)

    def cache_specs(self, spec: CacheSpec, prompt_length: int) -> list[CacheSpec]:
        """The first layer keeps every token, and the others keep only the latents."""
        first_latent = prompt_length - self.prompt_outputs
        latent_spec = CacheSpec(jnp.maximum(spec.padding - first_latent, 0), self.config.traits.latents, spec.kind)
        return [spec] + [latent_spec] * (self.config.layers - 1)

    def transform_next(self, x: Activations, context: Context) -> Output:
        return self.transform(x, context, None, first_latent=max(x.shape[1] - self.prompt_outputs, 0))


class PerceiverIO(Transformer):
    """Learned latents attend to the input in the first layer, and the input attends to them in the last.

    Each document has its own latents. For RoPE, they lie evenly along `Model.max_length`.
    """

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.latents = embedding_table(config.traits.latents, config.width, rngs)
        self.input_norm = norm(config, rngs)
        self.latent_norm = norm(config, rngs)
        self.stack.sections = (range(1), range(1, config.layers - 1), range(config.layers - 1, config.layers))

    def encode(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch latents width"]:
        """The latents of one document in each row. The last layer, which writes the outputs, is left out."""
        context = Context.of(tokens.shape[-1], None)
        x = self.with_positions(self.add_positions, self.vocabulary.embed(tokens), context, None)
        latents, _ = self._process_latents(x, context, self._latent_context(context, 1), None)
        return latents

    def transform(self, x: Activations, context: Context, key: PRNGKeyArray | None) -> Output:
        x = self.with_positions(self.add_positions, x, context, key)
        documents = context.document_slots(self.config.max_documents)
        context = dataclasses.replace(context, segment_ids=documents.slots)
        latent_context = self._latent_context(context, documents.slot_count)
        latents, reports = self._process_latents(x, context, latent_context, key)

        last_layer = range(self.config.layers - 1, self.config.layers)
        x, last_reports = self.stack.run(last_layer, x, context.attending_to(latent_context, latents), key=key)
        return self.output(self.stack.finish(x) * documents.validity.astype(x.dtype), reports + last_reports)

    def sites(self) -> dict[str, Site]:
        last = self.config.layers - 1
        return {
            name: Site(
                site.mixer,
                queries="tokens" if index == last else "latents",
                keys="tokens" if index == 0 else "latents",
                has_distances=False,
            )
            for index, (name, site) in enumerate(super().sites().items())
        }

    def _latent_context(self, context: Context, slots: int) -> Context:
        """The context of that many sets of latents in each row. A set that no document uses is padding."""
        count = self.config.traits.latents
        evenly_spaced = (jnp.arange(count) + 0.5) * (self.config.max_length / count)
        positions = jnp.tile(evenly_spaced.astype(int), (1, slots))
        if context.segment_ids is None:
            return context.among(None, positions)
        slot = jnp.repeat(jnp.arange(slots) + 1, count)
        is_used = slot <= context.segment_ids.max(axis=1, keepdims=True)
        return context.among(jnp.where(is_used, slot, 0), positions)

    def _process_latents(
        self, x: Activations, context: Context, latent_context: Context, key: PRNGKeyArray | None
    ) -> tuple[Activations, list[BlockReports]]:
        """The latents after every layer but the last."""
        slots = latent_context.positions.shape[1] // self.config.traits.latents
        latents = jnp.tile(self.latents[...].astype(x.dtype), (len(x), slots, 1))
        to_input = latent_context.attending_to(context, self.input_norm(x))
        latents, first_reports = self.stack.run(range(1), latents, to_input, key=key)
        latents, reports = self.stack.run(range(1, self.config.layers - 1), latents, latent_context, key=key)
        return self.latent_norm(latents), first_reports + reports
