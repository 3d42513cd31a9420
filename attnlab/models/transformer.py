"""The decoder, the encoder and the encoder-decoder."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnlab.attention.arguments import keywords_of, refuse_options
from attnlab.attention.attend import Stats
from attnlab.attention.documents import as_int32, checked_ids
from attnlab.errors import InputError
from attnlab.models.blocks import Stack
from attnlab.models.config import Model
from attnlab.models.context import Context, Probe
from attnlab.models.layers import AddPositions, Vocabulary, checked_tokens, dropout, logits, subkey


class Output(NamedTuple):
    hidden: Float[Array, "batch outputs width"]
    stats: OrderedDict[str, Stats]  # by attention layer. Ordered, since jit sorts a plain dict
    metrics: Mapping[str, Float[Array, ""]] = OrderedDict()  # what the layers log, by names such as "layer_0/gate"
    losses: Mapping[str, Float[Array, ""]] = OrderedDict()  # the layers' auxiliary losses, named likewise


class Transformer(nnx.Module):
    """A decoder or an encoder: they differ only in what their patterns see."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.vocabulary = Vocabulary(config, rngs=rngs)
        self.stack = Stack(config, rngs=rngs)
        self.add_positions = AddPositions(config, rngs=rngs)

    def __call__(
        self, tokens: Int[Array, "batch length"], segment_ids: Int[Array, "batch length"] | None = None, **options: Any
    ) -> Float[Array, "batch outputs vocabulary"]:
        """Float32 logits. Takes the options of `read`."""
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
        """The last hidden vectors, and each attention layer's statistics. Dropout is on only when given a `key`.

        Without `per_query_entropy`, cuDNN may serve, and then only each head's mean entropy is accurate.
        """
        known = [*keywords_of(Transformer.read), *keywords_of(self.transform)]
        refuse_options(f"This {type(self).__name__}", [name for name in options if name not in known], known)
        tokens = checked_tokens("tokens", tokens)
        [segment_ids] = as_int32(checked_ids("segment_ids", segment_ids, tokens.shape))
        context = Context.of(tokens.shape[1], segment_ids, probe, per_query_entropy or probe is not None)
        return self.transform(self.vocabulary.embed(tokens, segment_ids), context, key, **options)

    def transform(self, x: Float[Array, "batch length width"], context: Context, key: PRNGKeyArray | None) -> Output:
        """From token embeddings onwards."""
        x, stats = self.stack(self.enter(self.add_positions, x, context, key), context, key=key)
        return Output(x, numbered("layer_{}", stats))

    def enter(self, add_positions: AddPositions, x: Array, context: Context, key: PRNGKeyArray | None) -> Array:
        return dropout(add_positions(x, context.positions), self.config.dropout, subkey(key, 2**20))


class EncoderDecoder(Transformer):
    """The decoder reads `tokens`, and attends to the document of `source` that has the same segment id."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.encoder = Stack(config.encoder(), rngs=rngs)
        self.add_source_positions = AddPositions(config.encoder(), rngs=rngs)

    def read(
        self, tokens: Int[Array, "batch length"], segment_ids: Int[Array, "batch length"] | None = None, **options: Any
    ) -> Output:
        """Also takes `source`, and its `source_segment_ids` if there are `segment_ids`."""
        if options.get("source") is None:
            raise InputError("An encoder-decoder needs source=, the token ids that its encoder reads.")
        tokens, source = checked_tokens("tokens", tokens), checked_tokens("source", options["source"])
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
        x: Float[Array, "batch length width"],
        context: Context,
        key: PRNGKeyArray | None,
        *,
        source: Int[Array, "batch source_length"],
        source_segment_ids: Int[Array, "batch source_length"] | None = None,
    ) -> Output:
        source_context = Context.of(source.shape[-1], source_segment_ids, context.probe, context.per_query_entropy)
        encoded = self.encode(source, source_context, subkey(key, 2**21))
        decoded = self.decode(x, context, context.reading(source_context, encoded.hidden), key)
        return Output(decoded.hidden, encoded.stats | decoded.stats)

    def encode(self, source: Int[Array, "batch length"], context: Context, key: PRNGKeyArray | None = None) -> Output:
        x = self.enter(self.add_source_positions, self.vocabulary.embed(source, context.segment_ids), context, key)
        x, stats = self.encoder(x, context, key=key)
        return Output(x, numbered("encoder_{}", stats))

    def decode(self, x: Array, context: Context, cross_context: Context, key: PRNGKeyArray | None = None) -> Output:
        x, stats = self.stack(self.enter(self.add_positions, x, context, key), context, cross_context, key=key)
        return Output(x, numbered("decoder_{}", stats[::2]) | numbered("cross_{}", stats[1::2]))


def numbered(name: str, stats: Sequence[Stats]) -> OrderedDict[str, Stats]:
    return OrderedDict((name.format(index), each) for index, each in enumerate(stats))
