"""Synthetic long-range tasks: passkey retrieval, associative recall and copying.

Each serves both as training data and as a test. A task has the score of random guessing as `chance`, and a `metric`:
"exact" counts an example only if its whole answer is right, and "accuracy" counts each token.
"""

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
    """The parts of one row, which is: the start token, filler, the clue, more filler, and the question."""

    clue: Tokens  # What the model must remember.
    question: Tokens  # It includes the answer.
    is_answer: Bool[np.ndarray, "question"]  # Which tokens of the question are scored.
    filler: Tokens  # It is repeated until the row is full.
    depth: float = 0.0  # The fraction of the filler that lies before the clue.


@dataclasses.dataclass(frozen=True)
class Passkey:
    """Passkey retrieval (after Mohtashami and Jaggi 2023): a five-digit number is hidden in filler, and asked for."""

    depth: float | None = None  # Where the number is, from 0 at the start to 1 at the end. None is random.

    chance = 1 / 90_000
    metric = "exact"

    def __post_init__(self) -> None:
        check_types(self)
        if not 0 <= (self.depth or 0) <= 1:
            raise InputError(f"Passkey.depth must be from 0 to 1, not {self.depth}.")

    def example(self, rng: np.random.Generator, tokenizer: Tokenizer) -> Example:
        _require_digits(tokenizer)
        key = f" {rng.integers(10_000, 100_000)}"
        prompt = _encode_cached(tokenizer, " The pass key was")
        question = np.concatenate([prompt, tokenizer.encode(key)])
        return Example(
            clue=tokenizer.encode(f" The pass key is{key}."),
            question=question,
            is_answer=np.arange(len(question)) >= len(prompt),
            filler=_encode_cached(tokenizer, " The river runs on. The hills stand still. A day goes by."),
            depth=rng.random() if self.depth is None else self.depth,
        )


@dataclasses.dataclass(frozen=True)
class Recall:
    """Multi-query associative recall (after Arora et al. 2023).

    The clue is pairs of a key and a value. After the filler, each key comes once more, in another order, and its value
    is scored. Values may repeat, so that none can be found by elimination.
    """

    pairs: int = 8

    chance = 1 / 26
    metric = "accuracy"

    def __post_init__(self) -> None:
        check_types(self)
        if not 1 <= self.pairs <= 26:
            raise InputError(f"Recall.pairs must be from 1 to 26, not {self.pairs}.")

    def example(self, rng: np.random.Generator, tokenizer: Tokenizer) -> Example:
        keys = rng.choice(_character_ids(tokenizer, string.ascii_lowercase), self.pairs, replace=False)
        values = rng.choice(_character_ids(tokenizer, string.ascii_uppercase), self.pairs)
        pairs = np.stack([keys, values], axis=1)
        return Example(
            clue=pairs.ravel(),
            question=rng.permutation(pairs).ravel(),
            is_answer=np.tile([False, True], self.pairs),
            filler=_character_ids(tokenizer, "."),
        )


@dataclasses.dataclass(frozen=True)
class Copy:
    """Copying: `length` random letters are scored when they come again, after the filler and a colon."""

    length: int = 16

    chance = 1 / 26
    metric = "accuracy"

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(1, self, "length")

    def example(self, rng: np.random.Generator, tokenizer: Tokenizer) -> Example:
        letters = rng.choice(_character_ids(tokenizer, string.ascii_lowercase), self.length)
        dot, colon = _character_ids(tokenizer, ".:")
        question = np.append(colon, letters)
        return Example(clue=letters, question=question, is_answer=np.arange(len(question)) > 0, filler=np.array([dot]))


Task = Passkey | Recall | Copy


class TaskRows:
    """`count` rows that each hold one example of a task, for a model that scores the last `stride` targets of a row.

    Only the answers are scored. The salt differs in evaluation, which therefore draws other examples than training.
    """

    def __init__(self, task: Task, tokenizer: Tokenizer, length: int, stride: int, count: int) -> None:
        self.task = task
        self.tokenizer = tokenizer
        self.length = length
        self.count = count
        sample = task.example(np.random.default_rng(0), tokenizer)
        answer_span = len(sample.question) - sample.is_answer.argmax()
        if answer_span > stride:
            raise InputError(f"{task} has answers in its last {answer_span} tokens, and this model scores {stride}.")
        self._row(0, 0)  # This raises now, before any work is done, if an example does not fit in a row.

    def __len__(self) -> int:
        return self.count

    def take(self, index: Integers, salt: Integers) -> Batch:
        rows = [self._row(row_index, row_salt) for row_index, row_salt in zip(index, salt, strict=True)]
        tokens = np.stack([row_tokens for row_tokens, _ in rows])
        is_answer = np.stack([row_is_answer for _, row_is_answer in rows])
        inputs = tokens[:, :-1]
        return Batch(inputs, segment_ids=np.ones_like(inputs), targets=tokens[:, 1:], scored=is_answer[:, 1:])

    def _row(self, index: int, salt: int) -> tuple[Tokens, Bool[np.ndarray, "tokens"]]:
        """The `length` + 1 tokens of one example, and which of them are answers."""
        example = self.task.example(np.random.default_rng([salt, index]), self.tokenizer)
        needed = len(example.clue) + len(example.question)
        if needed > self.length:
            raise InputError(f"{self.task} needs a sequence of {needed} tokens or more, not {self.length}.")
        filler = np.resize(example.filler, self.length - needed)
        clue_at = round(example.depth * len(filler))
        start_token = np.array([self.tokenizer.start_id])
        parts = [start_token, filler[:clue_at], example.clue, filler[clue_at:], example.question]
        tokens = np.concatenate(parts).astype(np.int32)
        is_answer = np.pad(example.is_answer, (len(tokens) - len(example.question), 0))
        return tokens, is_answer


@functools.lru_cache(maxsize=16)
def _encode_cached(tokenizer: Tokenizer, text: str) -> Tokens:
    return tokenizer.encode(text)


@functools.lru_cache(maxsize=16)
def _require_digits(tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer that loses digits. All keys would look the same, and any model would seem to find them."""
    if tokenizer.lost_share(string.digits):
        raise InputError(f"The tokenizer {tokenizer.name} cannot write the digits of a pass key.")


@functools.lru_cache(maxsize=16)
def _character_ids(tokenizer: Tokenizer, characters: str) -> Tokens:
    """The token of each character. A tokenizer that gives two of them the same token, or ignores case, is refused."""
    # The last token is the character's own, since some tokenizers put a space before a text.
    ids = np.array([tokenizer.encode(character)[-1] for character in characters])
    if len(set(ids)) < len(ids) or tokenizer.encode("a")[-1] == tokenizer.encode("A")[-1]:
        raise InputError(f"The tokenizer {tokenizer.name} lacks a token of its own for each of {characters!r}.")
    return ids
