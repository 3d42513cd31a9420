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

# Scripts that do not put spaces between words, by the first word of their letters' Unicode names. Korean has spaces,
# but only after a word's particles.
_SCORED_BY_CHARACTER = ("HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# Such scripts count only if they make up this fraction of the letters. A few foreign names stay below it.
_MIN_FRACTION = 0.1
# Japanese mixes kana with Han characters, and Chinese has next to no kana.
_MIN_KANA_PER_HAN = 0.02


def translate(
    model: EncoderDecoder, tokenizer: Tokenizer, texts: Sequence[str], length: int, batch_size: int
) -> list[str]:
    """The greedy translation of each text. Sources and translations are cut at `length` tokens."""
    sources = [np.concatenate([[tokenizer.start_id], tokenizer.encode(text)])[:length] for text in texts]
    order = np.argsort([len(source) for source in sources], kind="stable")  # similar lengths finish together
    batch_size = min(batch_size, len(texts))
    batch_starts = range(0, len(texts), batch_size)
    translations = [""] * len(texts)
    for first in track(batch_starts, "Translating", len(batch_starts)):
        indices = np.resize(order[first : first + batch_size], batch_size)  # repeats fill the last batch
        batch = generate(model, tokenizer, [sources[index] for index in indices], length)
        for index, translation in zip(indices, batch, strict=True):
            translations[index] = translation
    return translations


def bleu(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """sacrebleu's corpus BLEU. The signature names the tokenizer, which suits the script of the references."""
    metric = sacrebleu.BLEU(force=True, tokenize=_bleu_tokenizer(references))
    # References as short as names or labels have no 4-grams, so even a perfect translation would score 0.
    metric.effective_order = all(len(metric.tokenizer(text).split()) < metric.max_ngram_order for text in references)
    score = metric.corpus_score(translations, [references]).score
    return {"bleu": score, "bleu_signature": str(metric.get_signature()), "pairs": len(references)}


def _bleu_tokenizer(references: Sequence[str]) -> str:
    """The name of sacrebleu's tokenizer: by words if spaces separate them, else by characters, or that for Chinese."""
    letters: Counter[str] = Counter()
    for character, count in Counter("".join(references)).items():
        if character.isalpha():
            script = unicodedata.name(character, "").removeprefix("HALFWIDTH ").partition(" ")[0]
            letters[script] += count
    by_character = sum(letters[script] for script in _SCORED_BY_CHARACTER)
    if by_character + letters["CJK"] <= _MIN_FRACTION * letters.total():
        return "13a"
    return "char" if by_character > _MIN_KANA_PER_HAN * letters["CJK"] else "zh"
