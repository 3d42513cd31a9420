"""The attention viewer: reads a text with a model, and keeps what fits in one page."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.stats import Stats
from attnlab.data.tokenizers import Ids, Tokenizer
from attnlab.errors import InputError
from attnlab.evaluation.links import Links, strongest
from attnlab.evaluation.map_picture import FAINTEST, palette, shades
from attnlab.evaluation.maps import Map, pool
from attnlab.evaluation.translation import translate
from attnlab.models.config import Model
from attnlab.models.transformer import EncoderDecoder, Transformer
from attnlab.reports.labels import Labels
from attnlab.reports.page import WEIGHT_BITS, Page, pack, render

MAX_TOKENS = 131_072
MAX_TRANSLATED = 1024  # greedy translation takes a pass for each token
# A page's budget, which all heads share. A cell takes a byte, and half as much again with summaries. A link takes four
# bytes. Together that is 22.7 MB in base64, before compression.
_CELLS = 6_000_000
_LINKS = 2_000_000
_SHORTEN = "Shorten the text, or keep its start with --tokens={0} (tokens={0} in Python)."

type Texts = dict[str, Ids]
"""What the model reads, by the name of its axis: "tokens", or "source" and "target"."""


class Detail(NamedTuple):
    """How much of each head a page holds."""

    size: int  # the most cells along a map's side
    queries: int  # how many have their strongest keys stored
    top_k: int  # the keys stored for each of those

    @classmethod
    def fitting(cls, heads: int, length: int) -> "Detail":
        """The most that fits the budget, for that many heads in all layers together and that many queries."""
        cells_per_head = _CELLS // heads
        links_per_head = _LINKS // heads
        queries = max(min(length, 2048, links_per_head // 12), 1)  # each query gets at least 12 keys
        most_keys = 1024 if queries == length else 32  # choosing many keys from a long text is slow
        return cls(
            size=min(math.isqrt(cells_per_head), 512),
            queries=queries,
            top_k=min(links_per_head // queries, most_keys),
        )


class _Observed(NamedTuple):
    """What the viewer's probe takes from a layer."""

    pooled: Map
    links: Links
    first_query: int  # the first of those that have links
    has_sink: bool  # whether a sink logit takes a part of each query's weight


def view(
    model: Transformer,
    tokenizer: Tokenizer,
    text: str | Iterable[str],
    target: str | None = None,
    *,
    tokens: int | None = None,
    focus: int | None = None,
    title: str = "Attention",
) -> Page:
    """A page that shows the model's attention on a text. Layers that have no attention map are only named.

    Args:
        text: a string, or its chunks. The start token is put before it.
        target: what an encoder-decoder's decoder reads. By default, its own translation of the text.
        tokens: keep only this many of the first tokens, of the text and of the target.
        focus: where the head view's queries begin, if the page cannot hold them all. By default it holds the last.
    """
    texts = _encode_texts(model, tokenizer, text, target, tokens)
    tokenizer.require_embedded(np.concatenate(list(texts.values())), model.config.vocab_size)
    length = max(len(ids) for ids in texts.values())
    if focus is not None and not 0 <= focus < length:
        raise InputError(f"The focus must be a token's position, from 0 to {length - 1}, not {focus}.")

    # A user's layer may have more heads than the description says, or attend several times. It is then read again.
    expected_heads = len(model.sites()) * model.config.heads
    stats = _read_maps(model, texts, focus, expected_heads)
    heads = sum(layer_stats.entropy.shape[1] for layer_stats in stats.values())
    if heads > expected_heads:
        stats = _read_maps(model, texts, focus, heads)
    if not stats:
        raise InputError(
            "There is nothing to view: no layer of this model has an attention map. "
            "A layer has one if it attends with Attention.attend, and returns the Stats that this gives."
        )

    labels = Labels(tokenizer, texts, model.config)
    layers = [_layer_data(layer, layer_stats, model, labels) for layer, layer_stats in stats.items()]
    data = {
        "facts": _facts(model, texts, list(stats), is_translated=target is None),
        "labels": labels.lists,
        "layers": layers,
        "palette": palette().tolist(),
        "faintest": FAINTEST,
        "weightBits": WEIGHT_BITS,
    }
    return render(title, data)


def _read_maps(model: Transformer, texts: Texts, focus: int | None, heads: int) -> dict[str, Stats]:
    """The statistics of the layers that have a map, at the detail that fits so many heads. Each has an `_Observed`."""
    traits = model.config.traits
    length = max(len(ids) for ids in texts.values())
    if traits.max_outputs is None:
        detail = Detail.fitting(heads, max(length, traits.latents))
        first_output = 0
    else:  # only the last tokens are queries
        detail = Detail.fitting(heads, length)
        first_output = max(length - traits.max_outputs, 0)

    def probe(inputs: AttentionInputs, stats: Stats) -> _Observed:
        queries = inputs.q.shape[1]
        count = min(queries, detail.queries)
        latest_first = queries - count
        first = latest_first if focus is None else min(max(focus - first_output, 0), latest_first)
        links = strongest(inputs, stats, first, count, detail.top_k)
        return _Observed(pool(inputs, stats, detail.size), links, first, has_sink=inputs.sink_logits is not None)

    options: dict[str, Any] = {"source": texts["source"][None]} if "source" in texts else {}
    ids = texts["target"] if "source" in texts else texts["tokens"]
    with _advice_on_length(model.config, length):
        # The model is not jitted as a whole, so that its layers share their compiled code.
        output = model.read(jnp.asarray(ids[None]), probe=probe, **options)
    return {layer: jax.device_get(stats) for layer, stats in output.stats.items() if stats.observed is not None}


def _layer_data(layer: str, stats: Stats, model: Transformer, labels: Labels) -> dict[str, Any]:
    """One layer as the page's scripts read it."""
    [entropy] = np.asarray(stats.entropy)
    if not np.isfinite(entropy).all():
        raise InputError(f"The attention of {layer} is not finite. The model may have diverged in training.")
    site = model.site(layer)
    pooled = stats.observed.pooled.at_site(site)
    links = stats.observed.links
    has_sink = bool(stats.observed.has_sink)
    _, query_count, top_k = links.keys.shape
    return {
        "name": layer,
        "queries": labels.describe(pooled.queries, site),
        "keys": [labels.describe(axis, site) for axis in pooled.keys],
        "entropy": entropy.mean(axis=-1).tolist(),
        "panels": [shades(panel) for panel in pooled.panels],
        "links": pack(links),
        "first": int(stats.observed.first_query),
        "count": query_count,
        "topK": top_k,
        "mostVisible": int(stats.visible.max()) - has_sink,  # `visible` counts a sink logit as a key
        "hasSink": has_sink,
    }


def _facts(model: Transformer, texts: Texts, shown_layers: list[str], is_translated: bool) -> list[str]:
    """The phrases in the page's header."""
    if "source" in texts:
        facts = [f"{name}: {len(ids):,} tokens" for name, ids in texts.items()]
        if is_translated:
            facts.append("the target is the model's own translation")
    else:
        facts = [f"tokens: {len(texts['tokens']):,}"]
    shown_sites = [model.site(layer) for layer in shown_layers]
    if without_map := [layer for layer, site in model.sites().items() if site not in shown_sites]:
        facts.append(f"no attention map: {', '.join(without_map)}")
    return facts


def _encode_texts(
    model: Transformer, tokenizer: Tokenizer, text: str | Iterable[str], target: str | None, tokens: int | None
) -> Texts:
    """Encodes the text and the target. An encoder-decoder that is given no target translates the text."""
    if tokens is not None and not 1 <= tokens <= MAX_TOKENS:
        raise InputError(f"The viewer takes 1 to {MAX_TOKENS:,} tokens, not {tokens:,}.")
    ids = _encode(tokenizer, text, tokens)
    if not isinstance(model, EncoderDecoder):
        if target is not None:
            raise InputError(f"Only an encoder-decoder reads a target, and this model is a plain {model.config.shape}.")
        return {"tokens": ids}
    if target is not None:
        return {"source": ids, "target": _encode(tokenizer, target, tokens)}
    if len(ids) > MAX_TRANSLATED:
        raise InputError(f"To view a source of more than {MAX_TRANSLATED:,} tokens, give its target too.")

    # A translation may be about twice as long as its source. The limit also cuts the source, so it is no shorter.
    length_limit = min(2 * len(ids) + 16, model.config.max_length, tokens or MAX_TOKENS)
    length_limit = max(length_limit, len(ids))
    with _advice_on_length(model.config, length_limit):
        [translation] = translate(model, tokenizer, [tokenizer.decode(ids[1:])], length_limit, batch_size=1)
    target_ids = np.insert(tokenizer.encode(translation), 0, tokenizer.start_id)
    return {"source": ids, "target": target_ids[:length_limit]}


def _encode(tokenizer: Tokenizer, text: str | Iterable[str], tokens: int | None) -> Ids:
    """The start token and the text's first tokens. It reads no more of the text than it must."""
    ids = np.array([tokenizer.start_id], np.int32)
    for chunk in tokenizer.encode_stream([text] if isinstance(text, str) else text):
        ids = np.append(ids, chunk[:MAX_TOKENS])
        if len(ids) > (tokens or MAX_TOKENS):
            break
    if len(ids) == 1:
        raise InputError("The text to view is empty.")
    ids = ids[:tokens]
    if len(ids) > MAX_TOKENS:
        raise InputError(f"The text is longer than the viewer's {MAX_TOKENS:,} tokens. {_SHORTEN.format(4096)}")
    return ids


@contextlib.contextmanager
def _advice_on_length(config: Model, length: int) -> Iterator[None]:
    """Adds how to shorten the text to a model's refusal of more than `Model.max_length` tokens."""
    try:
        yield
    except InputError as error:
        if length <= config.max_length or "Model.max_length" not in str(error):
            raise
        raise InputError(f"{error} {_SHORTEN.format(config.max_length)}") from error
