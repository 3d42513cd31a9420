"""Greedy translation with an encoder-decoder, and its BLEU score."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sacrebleu
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from attnlab.data.tokenizers import Tokenizer
from attnlab.models.context import Context
from attnlab.models.layers import logits
from attnlab.models.transformer import EncoderDecoder
from attnlab.progress import track


def translate(
    model: EncoderDecoder, tokenizer: Tokenizer, texts: Sequence[str], length: int, batch_size: int
) -> list[str]:
    """Sources and translations are cut at `length` tokens."""
    structure, weights = nnx.split(model)
    start = tokenizer.start_id
    decode = jax.jit(lambda weights, *source: _decode(nnx.merge(structure, weights), start, *source))
    sources = [np.concatenate([[start], tokenizer.encode(text)])[:length] for text in texts]
    order = np.argsort([len(source) for source in sources], kind="stable")  # like lengths finish together
    results = [""] * len(texts)
    for first in track(range(0, len(texts), batch_size), "Translating", -(-len(texts) // batch_size)):
        chosen = order[first : first + batch_size]
        tokens, segment_ids = np.zeros((2, batch_size, length), np.int32)
        for row, index in enumerate(chosen):
            tokens[row, : len(sources[index])], segment_ids[row, : len(sources[index])] = sources[index], 1
        for index, row in zip(chosen, np.asarray(decode(weights, tokens, segment_ids)), strict=False):
            results[index] = tokenizer.decode(row[row != start])
    return results


def bleu(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    metric = sacrebleu.BLEU(force=True)
    score = metric.corpus_score(translations, [references]).score
    return {"bleu": score, "bleu_signature": str(metric.get_signature()), "pairs": len(references)}


def _decode(
    model: EncoderDecoder, start: int, source: Int[Array, "batch length"], source_ids: Int[Array, "batch length"]
) -> Int[Array, "batch length+1"]:
    """Each step reads the translation so far afresh. The start token fills a row after its end."""
    batch, length = source.shape
    source_context = Context.of(length, source_ids)
    encoded = model.encode(source, source_context).hidden

    def extend(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, tokens, live = carry
        context = Context.of(length, ((jnp.arange(length) <= step) & live[:, None]).astype(jnp.int32))
        x = model.vocabulary.embed(tokens[:, :-1])
        hidden = model.decode(x, context, context.reading(source_context, encoded)).hidden[:, step]
        token = jnp.where(live, logits(hidden, model.vocabulary.output_table).argmax(axis=-1), start)
        return step + 1, tokens.at[:, step + 1].set(token), token != start

    initial = jnp.int32(0), jnp.full((batch, length + 1), start), source_ids[:, 0] > 0
    return lax.while_loop(lambda carry: (carry[0] < length) & carry[2].any(), extend, initial)[1]
