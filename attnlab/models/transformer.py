"""The decoder, the encoder and the encoder-decoder."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnlab.attention.arguments import keywords_of, refuse_options
from attnlab.attention.cache.layers import CacheSpec
from attnlab.attention.documents import as_int32, checked_ids
from attnlab.attention.stats import Stats
from attnlab.errors import InputError
from attnlab.models.blocks import Activations, Block, BlockReports
from attnlab.models.config import Model
from attnlab.models.context import Context, Probe
from attnlab.models.layers import Vocabulary, checked_tokens, dropout, logits, subkey
from attnlab.models.mixers.build import with_arrays_as_state
from attnlab.models.mixers.calling import Report
from attnlab.models.positions.base import PositionEncoding, build_encoding
from attnlab.models.sites import Axis, Site
from attnlab.models.stack import Stack

# Random keys are folded in with these numbers, which no layer's index reaches.
_EMBEDDING_KEY = 2**20
_ENCODER_KEY = 2**21


class Output(NamedTuple):
    """What a model computes before its logits. The dicts are ordered by layer, as `jit` would sort plain ones."""

    hidden: Float[Array, "batch outputs width"]
    stats: OrderedDict[str, Stats]  # of the layers that have any, by names such as "layer_0" or "layer_0/local"
    metrics: Mapping[str, Float[Array, ""]]  # what the layers log, by names such as "layer_0/gate"
    losses: Mapping[str, Float[Array, ""]]  # the layers' auxiliary losses, named in the same way

    @classmethod
    def of(cls, hidden: Array, reports: Mapping[str, Report]) -> "Output":
        """Gathers the reports of the layers with those names."""

        def gathered(field: str) -> OrderedDict[str, Any]:
            return OrderedDict(
                (f"{layer}/{name}" if name else layer, getattr(report, field)[name])
                for layer, report in reports.items()
                for name in sorted(getattr(report, field))
            )

        return cls(hidden, gathered("stats"), gathered("metrics"), gathered("losses"))


class Transformer(nnx.Module):
    """A decoder or an encoder. The two differ only in which tokens their mixers see."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.vocabulary = Vocabulary(config, rngs=rngs)
        self.stack = Stack(config, rngs=rngs)
        self.add_positions = _model_wide_encoding(self.stack, rngs)

    def __call__(
        self, tokens: Int[Array, "batch length"], segment_ids: Int[Array, "batch length"] | None = None, **options: Any
    ) -> Float[Array, "batch outputs vocabulary"]:
        """The logits, in float32. It takes the options of `read`."""
        options.setdefault("per_query_entropy", False)
        return logits(self.read(tokens, segment_ids, **options).hidden, self.vocabulary.output_table)

    def read(
        self,
        tokens: Int[Array, "batch length"],
        segment_ids: Int[Array, "batch length"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
        probe: Probe | None = None,
        per_query_entropy: bool = True,
        **options: Any,
    ) -> Output:
        """The last hidden vectors, and what each layer reports. Dropout is on only when it is given a `key`.

        Without `per_query_entropy`, cuDNN may serve, and then only each head's mean entropy is accurate.
        """
        known = [*keywords_of(Transformer.read), *keywords_of(self.transform)]
        refuse_options(f"This {type(self).__name__}", [name for name in options if name not in known], known)
        tokens = checked_tokens("tokens", tokens)
        [segment_ids] = as_int32(checked_ids("segment_ids", segment_ids, tokens.shape))
        context = Context.of(tokens.shape[1], segment_ids, probe, per_query_entropy or probe is not None)
        return self.transform(self.vocabulary.embed(tokens, segment_ids), context, key, **options)

    def transform(self, x: Activations, context: Context, key: PRNGKeyArray | None) -> Output:
        """The model from the token embeddings onwards."""
        x = self.with_positions(self.add_positions, x, context, key)
        x, reports = self.stack(x, context, key=key)
        return self.output(x, reports)

    def with_positions(
        self, encoding: PositionEncoding, x: Activations, context: Context, key: PRNGKeyArray | None
    ) -> Activations:
        """The first block's input: the token embeddings with their positions, after dropout."""
        x = encoding.embed(x, context.positions).astype(x.dtype)
        return dropout(x, self.config.dropout, subkey(key, _EMBEDDING_KEY))

    def output(self, hidden: Activations, reports: Iterable[BlockReports]) -> Output:
        return Output.of(hidden, _numbered("layer", (report.mixer for report in reports)))

    def sites(self) -> dict[str, Site]:
        """Where each layer's mixer sits, by the layer's name and in order."""
        return _numbered("layer", _sites_of(self.stack, "tokens"))

    def site(self, name: str) -> Site:
        """The site of any entry in `Output.stats`."""
        layer, _, _ = name.partition("/")
        return self.sites()[layer]

    def require_unstacked(self, purpose: str) -> None:
        """Refuses a model that `stack_layers` has converted, for a purpose that needs each layer's own weights."""
        if any(isinstance(module, Stack) and module.repeats for module in vars(self).values()):
            raise InputError(f"{purpose} needs the model itself, and not the copy that stack_layers made of it.")

    @property
    def prompt_outputs(self) -> int | None:
        """If `Traits.max_outputs` is set, how many of those positions a prompt takes. New tokens fill the others."""
        return None

    def cache_specs(self, spec: CacheSpec, prompt_length: int) -> list[CacheSpec]:
        """What each layer's decoding state is made for, given a padded prompt of that length."""
        return [spec] * self.config.layers

    def transform_next(self, x: Activations, context: Context) -> Output:
        """`transform` for the next tokens in generation. The context holds each layer's decoding state."""
        return self.transform(x, context, None)


class EncoderDecoder(Transformer):
    """The decoder reads `tokens`, and attends to the document of `source` that has the same segment id."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.encoder = Stack(config.encoder(), rngs=rngs)
        self.add_source_positions = _model_wide_encoding(self.encoder, rngs)

    def read(
        self, tokens: Int[Array, "batch length"], segment_ids: Int[Array, "batch length"] | None = None, **options: Any
    ) -> Output:
        """It also takes `source`, and `source_segment_ids` if there are `segment_ids`."""
        if options.get("source") is None:
            raise InputError("An encoder-decoder needs source=, the token ids that its encoder reads.")
        tokens = checked_tokens("tokens", tokens)
        source = checked_tokens("source", options["source"])
        if len(source) != len(tokens):
            raise InputError(f"source needs a row for each of the {len(tokens)} rows of tokens, and has {len(source)}.")
        segment_ids, source_segment_ids = as_int32(
            checked_ids("segment_ids", segment_ids, tokens.shape),
            checked_ids("source_segment_ids", options.get("source_segment_ids"), source.shape),
        )
        options |= {"source": source, "source_segment_ids": source_segment_ids}
        return super().read(tokens, segment_ids, **options)

    def transform(  # type: ignore[override]
        self,
        x: Activations,
        context: Context,
        key: PRNGKeyArray | None,
        *,
        source: Int[Array, "batch source_length"],
        source_segment_ids: Int[Array, "batch source_length"] | None = None,
    ) -> Output:
        source_context = Context.of(source.shape[-1], source_segment_ids, context.probe, context.per_query_entropy)
        encoded, encoder_reports = self.encode(source, source_context, subkey(key, _ENCODER_KEY))
        hidden, decoder_reports = self.decode(x, context, context.attending_to(source_context, encoded), key)
        reports = _named_by_stack(
            encoder=(report.mixer for report in encoder_reports),
            decoder=(report.mixer for report in decoder_reports),
            cross=(report.cross_attention for report in decoder_reports),
        )
        return Output.of(hidden, reports)

    def encode(
        self, source: Int[Array, "batch length"], context: Context, key: PRNGKeyArray | None = None
    ) -> tuple[Activations, list[BlockReports]]:
        x = self.vocabulary.embed(source, context.segment_ids)
        x = self.with_positions(self.add_source_positions, x, context, key)
        return self.encoder(x, context, key=key)

    def decode(
        self, x: Activations, context: Context, cross_context: Context, key: PRNGKeyArray | None = None
    ) -> tuple[Activations, list[BlockReports]]:
        x = self.with_positions(self.add_positions, x, context, key)
        return self.stack(x, context, cross_context, key=key)

    def sites(self) -> dict[str, Site]:
        cross_attentions = (block.cross_attention for block in _blocks_of(self.stack))
        return _named_by_stack(
            encoder=_sites_of(self.encoder, "source"),
            decoder=_sites_of(self.stack, "target"),
            cross=(Site(layer, "target", "source", has_distances=False) for layer in cross_attentions),
        )


def _model_wide_encoding(stack: Stack, rngs: nnx.Rngs) -> PositionEncoding:
    """The position encoding that serves the embeddings and every layer of the stack, or else one that does nothing."""
    config = stack.config.layer(0)
    [kind] = config.encodings
    if not kind.serves_whole_model():
        return PositionEncoding(config, rngs=rngs)
    encoding = with_arrays_as_state(build_encoding(config, rngs))
    for _, module in list(nnx.iter_modules(stack)):
        for name, value in list(vars(module).items()):
            if type(value) is kind:  # a layer has built its own, which this one replaces
                setattr(module, name, encoding)
    return encoding


def _sites_of(stack: Stack, axis: Axis) -> list[Site]:
    return [Site(block.attention, axis, axis, block.config.traits.has_distances) for block in _blocks_of(stack)]


def _blocks_of(stack: Stack) -> list[Block]:
    return [stack.block_like(index) for index in range(stack.config.layers)]


def _numbered[T](prefix: str, values: Iterable[T]) -> dict[str, T]:
    return {f"{prefix}_{index}": value for index, value in enumerate(values)}


def _named_by_stack(**values_by_prefix: Iterable[Any]) -> dict[str, Any]:
    return {
        name: value for prefix, values in values_by_prefix.items() for name, value in _numbered(prefix, values).items()
    }
