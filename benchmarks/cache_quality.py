"""What an FP8 cache costs in perplexity, and saves in memory. A text is read in windows, each through a fresh cache.

python -m benchmarks.cache_quality --model=HuggingFaceTB/SmolLM2-135M --data=book.txt
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import attnlab
from attnlab.attention.cache.layers import CacheKind, CacheSpec
from attnlab.data.corpus import load_corpus
from attnlab.evaluation.losses import token_losses
from attnlab.evaluation.provenance import text_record
from attnlab.models import cached
from attnlab.models.transformer import Transformer
from attnlab.reports.captions import text_caption
from attnlab.reports.tables import Table


@jax.jit(static_argnums=2)
def mean_loss(model: Transformer, window: jax.Array, kind: CacheKind) -> jax.Array:
    """The loss on one window. Every key and value is stored before any query reads it, as in decoding."""
    cache = cached.new_cache(model, CacheSpec(jnp.zeros((1, 1), int), len(window) - 1, kind))
    _, hidden = cached.extend(model, cache, window[None, :-1])
    losses, _ = token_losses(hidden, model.vocabulary.output_table, window[None, 1:])
    return losses.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--windows", type=int, help="this many, spread over the text (default: all)")
    options = parser.parse_args()

    model, tokenizer = attnlab.load(options.model)
    corpus = load_corpus(attnlab.Data(options.data), tokenizer)
    length = options.seq_len
    whole_windows = (int(corpus.offsets[-1]) - 1) // length
    if not whole_windows:
        parser.error(f"{corpus.name} is shorter than one window of {length:,} tokens.")
    window_count = min(options.windows or whole_windows, whole_windows)
    starts = np.linspace(0, whole_windows, window_count, endpoint=False, dtype=int) * length

    rows = []
    for kind in ("plain", "fp8"):
        losses = [mean_loss(model, corpus.take(start + np.arange(length + 1)), kind) for start in starts]
        if not np.isfinite(losses).all():
            raise SystemExit(f"With the {kind} cache, the loss is not finite.")
        layers = cached.new_cache(model, CacheSpec(jnp.zeros((1, 1), int), length, kind)).layers
        cache_bytes = sum(each.nbytes for layer in layers for each in jax.tree.leaves(layer.rows))
        bfloat16_bytes = sum(4 * layer.rows.k.size for layer in layers)  # keys and values, at two bytes each
        rows.append([kind, float(np.exp(np.mean(losses))), cache_bytes // length, cache_bytes / bfloat16_bytes])
    title = f"{options.model} on {window_count:,} windows of {length:,} tokens"
    header = ["cache", "perplexity", "bytes a token", "of bfloat16"]
    print(Table(title, header, rows, text_caption(text_record(corpus))).text())


if __name__ == "__main__":
    main()
