"""Whether a window with sinks streams: the mean loss by stretch of positions, in one pass over one long text.

python -m benchmarks.streaming --model=HuggingFaceTB/SmolLM2-135M --data=book.txt

Some stretches of a text are harder than others. So the last column scores the same targets in fresh short rows, in
which no position is large. A column that rises above that one is drifting.
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

import attnlab
from attnlab.attention.cache.layers import CacheSpec
from attnlab.data.corpus import load_corpus
from attnlab.evaluation.losses import token_losses
from attnlab.models import cached
from attnlab.models.cached import Cache
from attnlab.models.transformer import Transformer
from attnlab.reports.tables import Table


@jax.jit
def read_stretch(model: Transformer, cache: Cache, tokens: Int[Array, "stretch+1"]) -> tuple[Cache, Array]:
    cache, hidden = cached.extend(model, cache, tokens[None, :-1])
    losses, _ = token_losses(hidden, model.vocabulary.output_table, tokens[None, 1:])
    return cache, losses.mean()


def streamed(model: Transformer, tokens: Int[np.ndarray, "length+1"], stretch: int) -> list[float]:
    """Each stretch's mean loss, with one cache carried through the whole text."""
    cache = cached.new_cache(model, CacheSpec(np.zeros((1, 1), np.int32), len(tokens)))  # type: ignore[arg-type]
    losses = []
    for first in range(0, len(tokens) - 1, stretch):
        cache, loss = read_stretch(model, cache, tokens[first : first + stretch + 1])
        losses.append(float(loss))
    return losses


@jax.jit
def read_row(model: Transformer, tokens: Int[Array, "length+1"]) -> Float[Array, "length"]:
    hidden = model.read(tokens[None, :-1]).hidden
    [losses], _ = token_losses(hidden, model.vocabulary.output_table, tokens[None, 1:])
    return losses


def restarted(model: Transformer, tokens: Int[np.ndarray, "length+1"], stretch: int, window: attnlab.Window) -> list:
    """Each stretch's mean loss in a row of its own, which has the text's first tokens and one window before it."""
    losses = []
    for first in range(0, len(tokens) - 1, stretch):
        earlier = tokens[:first]
        context = np.concatenate([earlier[: window.sinks], earlier[window.sinks :][-window.size :]])
        row = np.concatenate([context, tokens[first : first + stretch + 1]])
        losses.append(float(read_row(model, row)[-stretch:].mean()))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True, help="its first document is read")
    parser.add_argument("--tokens", type=int, default=18_432, help="rounded down to whole stretches")
    parser.add_argument("--stretch", type=int, default=2048)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--sinks", type=int, default=4)
    options = parser.parse_args()

    window = attnlab.Window(options.window, options.sinks)
    stretch = options.stretch
    load = functools.partial(attnlab.load, options.model, attention=window)
    at_text_positions, tokenizer = load(sink_positions="text")
    corpus = load_corpus(attnlab.Data(options.data), tokenizer)
    length = options.tokens // stretch * stretch
    if not 0 < length < corpus.offsets[1]:
        parser.error(f"--tokens must be from one stretch to the first document's {corpus.offsets[1] - 1:,}.")
    tokens = corpus.take(np.arange(length + 1))

    def streamed_with(**changes: Any) -> list[float]:
        model, _ = load(**changes)
        return streamed(model, tokens, stretch)

    columns = {
        "sinks in the cache": streamed_with(sink_positions="cache"),
        "sinks in the text": streamed(at_text_positions, tokens, stretch),
        "no sinks": streamed_with(attention=attnlab.Window(window.size)),
        "fresh rows": restarted(at_text_positions, tokens, stretch, window),
    }
    stretches = [f"{first:,} to {first + stretch - 1:,}" for first in range(0, length, stretch)]
    rows = [list(row) for row in zip(stretches, *columns.values(), strict=True)]
    title = f"Mean loss in nats, with a window of {window.size} and {window.sinks} sinks"
    print(Table(title, ["positions", *columns], rows).text())


if __name__ == "__main__":
    main()
