"""BLEU in scripts with and without spaces."""

import math
import random

import pytest
import sacrebleu

from attnlab.evaluation.translation import bleu


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("今天天气很好，我们去公园散步。", "zh"),  # noqa: RUF001
        ("我用 Python 和 TensorFlow 写程序。", "zh"),
        ("今日は天気がいいので、公園を散歩します。", "char"),
        ("東京都知事選挙の投票率発表", "char"),
        ("오늘은 날씨가 좋습니다", "char"),
        ("วันนี้อากาศดีมาก", "char"),
        ("Die Änderung in Österreich gilt ab heute.", "13a"),
        ("The old name of the city, 北京, means the northern capital.", "13a"),
        ("Сегодня очень хорошая погода.", "13a"),
        ("Guten Morgen", "13a"),
    ],
)
def test_a_perfect_translation_scores_100(reference, tokenizer):
    scores = bleu([reference] * 2, [reference] * 2)
    assert scores["bleu"] == pytest.approx(100) and f"tok:{tokenizer}|" in scores["bleu_signature"]


def test_chinese_is_scored_by_the_n_grams_of_its_characters():
    precisions = [7 / 8, 6 / 7, 5 / 6, 4 / 5]  # only the last of eight characters is wrong
    scores = bleu(["一二三四五六七九"], ["一二三四五六七八"])
    assert scores["bleu"] == pytest.approx(100 * math.prod(precisions) ** 0.25)


def test_words_are_scored_as_sacrebleu_does_by_default():
    rng, words = random.Random(0), ["der", "Änderung", "in", "gilt", "heute."]
    translations, references = ([" ".join(rng.choices(words, k=rng.randint(1, 9))) for _ in range(50)] for _ in "ab")
    assert bleu(translations, references)["bleu"] == sacrebleu.corpus_bleu(translations, [references]).score > 0
