"""Tasks that can be solved only by reaching far back. Each is a training source and a test."""

import dataclasses
import functools
import string

import numpy as np
from jaxtyping import Bool, Int

from attnlab.checking import check_types
from attnlab.data.batches import Batch, Integers
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError, require_at_least

type Tokens = Int[np.ndarray, "tokens"]


@dataclasses.dataclass(frozen=True)
class Example:
    """Filler goes round the clue until the row is full. The question ends the row."""

    clue: Tokens
    question: Tokens
    answers: Bool[np.ndarray, "question"]
    filler: Tokens
    depth: float = 0.0  # the share of the filler that lies before the clue


@dataclasses.dataclass(frozen=True)
class Passkey:
    """A five-digit number hidden in filler (after Mohtashami and Jaggi 2023). It counts only if all of it is right."""

    depth: float | None = None  # from 0, the start, to 1, the end. None: anywhere

    chance = 1 / 90_000
    metric = "exact"

    def __post_init__(self) -> None:
        check_types(self)
        if not 0 <= (self.depth or 0) <= 1:
            raise InputError(f"Passkey.depth must be from 0 to 1, not {self.depth}.")

    def example(self, rng: np.random.Generator, tokenizer: Tokenizer) -> Example:
        _require_digits(tokenizer)
        key = f" {rng.integers(10_000, 100_000)}"
        prompt, answer = _encode(tokenizer, " The pass key was"), tokenizer.encode(key)
        question = np.concatenate([prompt, answer])
        filler = _encode(tokenizer, " The river runs on. The hills stand still. A day goes by.")
        clue, answers = tokenizer.encode(f" The pass key is{key}."), np.arange(len(question)) >= len(prompt)
        return Example(clue, question, answers, filler, rng.random() if self.depth is None else self.depth)


@dataclasses.dataclass(frozen=True)
class Recall:
    """Multi-query associative recall (after Arora et al. 2023): pairs of a key and a value, and after the gap each
    key once more, in another order. Values may repeat, so that none can be found by elimination."""

    pairs: int = 8

    chance = 1 / 26
    metric = "accuracy"

    def __post_init__(self) -> None:
        check_types(self)
        if not 1 <= self.pairs <= 26:
            raise InputError(f"Recall.pairs must be from 1 to 26, not {self.pairs}.")

    def example(self, rng: np.random.Generator, tokenizer: Tokenizer) -> Example:
        keys = rng.choice(_symbols(tokenizer, string.ascii_lowercase), self.pairs, replace=False)
        pairs = np.stack([keys, rng.choice(_symbols(tokenizer, string.ascii_uppercase), self.pairs)], axis=1)
        answers = np.arange(pairs.size) % 2 == 1
        return Example(pairs.ravel(), rng.permutation(pairs).ravel(), answers, _symbols(tokenizer, "."))


@dataclasses.dataclass(frozen=True)
class Copy:
    """Random letters, and after the gap and a colon the same again."""

    length: int = 16

    chance = 1 / 26
    metric = "accuracy"

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "length")

    def example(self, rng: np.random.Generator, tokenizer: Tokenizer) -> Example:
        letters = rng.choice(_symbols(tokenizer, string.ascii_lowercase), self.length)
        dot, colon = _symbols(tokenizer, ".:")
        return Example(letters, np.append(colon, letters), np.arange(self.length + 1) > 0, np.array([dot]))


Task = Passkey | Recall | Copy


class TaskRows:
    """One example a row. Only the answers are scored, and evaluation draws other examples than training."""

    def __init__(self, task: Task, tokenizer: Tokenizer, length: int, stride: int, count: int) -> None:
        self.task, self.tokenizer, self.length, self.count = task, tokenizer, length, count
        sample = task.example(np.random.default_rng(0), tokenizer)
        if (needed := len(sample.question) - sample.answers.argmax()) > stride:
            raise InputError(f"{task} has answers in its last {needed} tokens, and this model scores {stride}.")
        self._row(0, 0)

    def __len__(self) -> int:
        return self.count

    def take(self, index: Integers, salt: Integers) -> Batch:
        stream, answers = map(np.stack, zip(*map(self._row, index, salt), strict=True))
        return Batch(stream[:, :-1], np.ones_like(stream[:, 1:]), stream[:, 1:], answers[:, 1:])

    def _row(self, index: int, salt: int) -> tuple[Tokens, Bool[np.ndarray, "tokens"]]:
        example = self.task.example(np.random.default_rng([salt, index]), self.tokenizer)
        gap = self.length - len(example.clue) - len(example.question)
        if gap < 0:
            raise InputError(f"{self.task} needs a sequence of {self.length - gap} tokens or more, not {self.length}.")
        before, after = np.split(np.resize(example.filler, gap), [round(example.depth * gap)])
        stream = np.concatenate([[self.tokenizer.start_id], before, example.clue, after, example.question])
        return stream.astype(np.int32), np.pad(example.answers, (len(stream) - len(example.answers), 0))


@functools.lru_cache(maxsize=16)
def _encode(tokenizer: Tokenizer, text: str) -> Tokens:
    return tokenizer.encode(text)


@functools.lru_cache(maxsize=16)
def _require_digits(tokenizer: Tokenizer) -> None:
    """If digits became the unknown token, all keys would look the same, and any model would seem to find them."""
    if tokenizer.lost_share(string.digits):
        raise InputError(f"The tokenizer {tokenizer.name} cannot write the digits of a pass key.")


@functools.lru_cache(maxsize=16)
def _symbols(tokenizer: Tokenizer, characters: str) -> Tokens:
    ids = np.array([tokenizer.encode(character)[-1] for character in characters])
    if len(set(ids)) < len(ids) or tokenizer.encode("a")[-1] == tokenizer.encode("A")[-1]:
        raise InputError(f"The tokenizer {tokenizer.name} lacks a token of its own for each of {characters!r}.")
    return ids
