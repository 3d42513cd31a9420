"""Greedy translation with an encoder-decoder, and its BLEU score."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sacrebleu

from attnlab.data.tokenizers import Tokenizer
from attnlab.generation.text import generate
from attnlab.models.transformer import EncoderDecoder
from attnlab.progress import track


def translate(
    model: EncoderDecoder, tokenizer: Tokenizer, texts: Sequence[str], length: int, batch_size: int
) -> list[str]:
    """Sources and translations are cut at `length` tokens."""
    sources = [np.concatenate([[tokenizer.start_id], tokenizer.encode(text)])[:length] for text in texts]
    order = np.argsort([len(source) for source in sources], kind="stable")  # like lengths finish together
    results, size = [""] * len(texts), min(batch_size, len(texts))
    for first in track(range(0, len(texts), size), "Translating", -(-len(texts) // size)):
        chosen = np.resize(order[first : first + size], size)  # repeats fill the last batch
        for index, text in zip(chosen, generate(model, tokenizer, [sources[i] for i in chosen], length), strict=True):
            results[index] = text
    return results


def bleu(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    metric = sacrebleu.BLEU(force=True)
    score = metric.corpus_score(translations, [references]).score
    return {"bleu": score, "bleu_signature": str(metric.get_signature()), "pairs": len(references)}
