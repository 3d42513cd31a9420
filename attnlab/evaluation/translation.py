"""Greedy translation with an encoder-decoder, and its BLEU score."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import sacrebleu

from attnlab.data.tokenizers import Tokenizer
from attnlab.generation.text import generate
from attnlab.models.transformer import EncoderDecoder
from attnlab.progress import track

# By the first word of their letters' Unicode names. Korean has spaces, but only after a word's particles.
_SCORED_BY_CHARACTER = ("HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_LEAST_SHARE = 0.1  # of the letters, for a script to count. Names in another script stay below it
_LEAST_KANA = 0.02  # for each Han character. Japanese mixes the two, and Chinese has next to no kana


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
    """sacrebleu's corpus BLEU. The signature names the tokenizer, which suits the script of the references."""
    metric = sacrebleu.BLEU(force=True, tokenize=_bleu_tokenizer(references))
    # References as short as names or labels have no 4-grams, so even a perfect translation would score 0.
    metric.effective_order = all(len(metric.tokenizer(text).split()) < metric.max_ngram_order for text in references)
    score = metric.corpus_score(translations, [references]).score
    return {"bleu": score, "bleu_signature": str(metric.get_signature()), "pairs": len(references)}


def _bleu_tokenizer(references: Sequence[str]) -> str:
    """Words where spaces part them, and otherwise characters. sacrebleu has its own rules for Chinese."""
    letters: Counter[str] = Counter()
    for character, count in Counter("".join(references)).items():
        if character.isalpha():
            script = unicodedata.name(character, "").removeprefix("HALFWIDTH ").partition(" ")[0]
            letters[script] += count
    by_character = sum(letters[script] for script in _SCORED_BY_CHARACTER)
    if by_character + letters["CJK"] <= _LEAST_SHARE * letters.total():
        return "13a"
    return "char" if by_character > _LEAST_KANA * letters["CJK"] else "zh"
