"""Text to ids and back: UTF-8 bytes, or any Hugging Face tokenizer.json."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from jaxtyping import Int
from tokenizers import pre_tokenizers

from attnlab.data.locations import at_revision, cause_of, download, existing_path, is_hub_name
from attnlab.errors import InputError

type Ids = Int[np.ndarray, "tokens"]

# A long text is encoded in sections of about this many characters: the library needs over 100 bytes for each.
SECTION = 1 << 15
_CONTEXT = 256
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "config.json")
_USUAL_START_TOKENS = ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[CLS]")
_ADDED_START_TOKEN = "<|start|>"


class Tokenizer(ABC):
    """Encoding adds no special tokens, and text that spells one stays text."""

    name: str
    vocab_size: int
    start_id: int
    stop_ids: tuple[int, ...]  # they end a generated text
    fingerprint: str
    opens_prompts = True  # a prompt gets the start token, as a document does

    def encode(self, text: str) -> Ids:
        return np.concatenate([np.empty(0, np.int32), *self.encode_stream([text])])

    def lost_share(self, text: str) -> float:
        """The share of the text's UTF-8 bytes that encoding and decoding drop or change.

        White space round the text does not count, since many decoders strip it, and nor does what a decoder adds.
        """
        lost = Counter(text.strip()) - Counter(self.decode(self.encode(text)))
        return sum(count * len(character.encode()) for character, count in lost.items()) / max(len(text.encode()), 1)

    @property
    @abstractmethod
    def byte_lengths(self) -> Int[np.ndarray, "vocabulary"]:
        """How many UTF-8 bytes of text each id stands for. A special token stands for none.

        The space that some tokenizers put before a text's first word counts as a byte of that word's token.
        """

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> tuple[Ids, Int[np.ndarray, "texts"]]:
        """The ids of many short texts, end to end, and how many each has."""

    @abstractmethod
    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        """The ids of one text of any length, which arrives in chunks that may end anywhere."""

    @abstractmethod
    def decode(self, ids: Ids | Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @abstractmethod
    def pieces(self, ids: Ids | Sequence[int]) -> list[str]:
        """One string to display for each id."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the files from which `load_tokenizer`, or transformers, makes this tokenizer again, offline."""

    def adds_start_by_itself(self) -> bool:
        """Whether transformers would put the start token before a text."""
        return True


class ByteTokenizer(Tokenizer):
    name = fingerprint = "bytes"
    vocab_size = 257
    start_id = 256
    stop_ids = (start_id,)

    @cached_property
    def byte_lengths(self) -> Int[np.ndarray, "vocabulary"]:
        return (np.arange(self.vocab_size) != self.start_id).astype(np.int32)

    def encode_batch(self, texts: Sequence[str]) -> tuple[Ids, Int[np.ndarray, "texts"]]:
        encoded = [text.encode() for text in texts]
        return np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32), np.fromiter(map(len, encoded), np.int64)

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        sections = (chunk[start : start + SECTION] for chunk in chunks for start in range(0, len(chunk), SECTION))
        return (self.encode_batch([section])[0] for section in sections)

    def decode(self, ids: Ids | Sequence[int]) -> str:
        ids = np.asarray(ids)
        return ids[ids < self.start_id].astype(np.uint8).tobytes().decode(errors="replace")

    def pieces(self, ids: Ids | Sequence[int]) -> list[str]:
        return [
            chr(byte) if byte < 128 else f"<{byte:02X}>" if byte < self.start_id else _ADDED_START_TOKEN
            for byte in np.asarray(ids).tolist()
        ]

    def save(self, folder: Path) -> None:
        # A byte-level vocabulary spells printable bytes as themselves, and the others from U+0100 on, in order.
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (letter for letter in alphabet if ord(letter) > 255)
        spellings = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(spellings, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([_ADDED_START_TOKEN])
        opening = [(_ADDED_START_TOKEN, self.start_id)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            f"{_ADDED_START_TOKEN} $A", special_tokens=opening
        )
        HuggingFaceTokenizer(self.name, backend.to_str(), {"bos_token": _ADDED_START_TOKEN}).save(folder)


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, definition: str, settings: dict[str, Any]) -> None:
        """`definition` is the text of a tokenizer.json; `settings` may name its special tokens."""
        self._backend = tokenizers.Tokenizer.from_str(definition)
        start_id = _find_start_id(self._backend, settings)
        if start_id is None:
            self._backend.add_special_tokens([_ADDED_START_TOKEN])
            start_id, definition = self._backend.get_vocab()[_ADDED_START_TOKEN], self._backend.to_str()
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        if isinstance(self._backend.model, tokenizers.models.BPE):
            self._backend.model.dropout = None
        else:
            _break_special_spellings(self._backend)
        self._definition = definition
        self.name = name
        self.start_id = start_id
        self.stop_ids = tuple(dict.fromkeys([*_find_stop_ids(self._backend, settings), start_id]))
        self._kept_settings = {key: settings[key] for key in ("chat_template", "pad_token") if settings.get(key)}
        self.vocab_size = max(self._backend.get_vocab().values()) + 1
        self.fingerprint = xxhash.xxh3_128_hexdigest(f"{start_id} {definition}".encode())

    @cached_property
    def byte_lengths(self) -> Int[np.ndarray, "vocabulary"]:
        lengths = np.zeros(self.vocab_size, np.int32)
        vocabulary = self._backend.get_vocab(with_added_tokens=False)
        ids = list(vocabulary.values())
        if self._decodes_with("ByteLevel"):  # such a vocabulary spells each byte as one character
            lengths[ids] = list(map(len, vocabulary))
        else:
            # Each token is decoded between two others, since decoders drop spaces at either end of a text.
            rows = [[self.start_id, self.start_id], *([self.start_id, token, self.start_id] for token in ids)]
            frame, *framed = self._backend.decode_batch(rows, skip_special_tokens=False)
            lengths[ids] = [len(text.encode()) - len(frame.encode()) for text in framed]
            lengths[list(self.fallback_ids)] = 1
        for index, token in self._backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if token.special else len(token.content.encode())
        return lengths

    @cached_property
    def fallback_ids(self) -> frozenset[int]:
        if not self._decodes_with("ByteFallback"):
            return frozenset()
        return frozenset(self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)) - {None}

    def encode_batch(self, texts: Sequence[str]) -> tuple[Ids, Int[np.ndarray, "texts"]]:
        rows = self._encode(*texts)
        return np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64)

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        for batch in batched(self._sections(chunks), 32):
            rows = self._encode(*(text for text, _ in batch))
            yield from (np.array(row[skip:], np.int32) for row, (_, skip) in zip(rows, batch, strict=True))

    def decode(self, ids: Ids | Sequence[int]) -> str:
        return self._backend.decode(np.asarray(ids).tolist())

    def pieces(self, ids: Ids | Sequence[int]) -> list[str]:
        # Decoded after another token, since many decoders drop the first token's leading space.
        lead = self._backend.decode([self.start_id], skip_special_tokens=False)
        pairs = [[self.start_id, token] for token in np.asarray(ids).tolist()]
        return [text.removeprefix(lead) for text in self._backend.decode_batch(pairs, skip_special_tokens=False)]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_bytes(self._definition.encode())
        bos, eos = map(self._backend.id_to_token, (self.start_id, self.stop_ids[0]))
        settings = {"bos_token": bos, "eos_token": eos, "tokenizer_class": "PreTrainedTokenizerFast"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | self._kept_settings, indent=2))
        ids = {"bos_token_id": self.start_id, "eos_token_id": self.stop_ids}
        (folder / "generation_config.json").write_text(json.dumps(ids, indent=2))

    def adds_start_by_itself(self) -> bool:
        return self._backend.encode("a").ids[:1] == [self.start_id]

    def _decodes_with(self, step: str) -> bool:
        decoder = self._backend.decoder
        return decoder is not None and f'"type":"{step}"' in decoder.__getstate__().decode()

    def _encode(self, *texts: str) -> list[list[int]]:
        try:
            return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # the library raises no narrower kind
            raise InputError(f"The tokenizer {self.name} cannot encode this text: {cause_of(error)}.") from error

    def _sections(self, chunks: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Overlapping sections, each with the count of its first tokens that the section before it gave.

        The overlap absorbs whatever a tokenizer does at the start of a text, such as adding a space.
        """
        text, skip = "", 0
        for chunk in chunks:
            text, start = text + chunk, 0
            while len(text) - start > SECTION + 3 * _CONTEXT:
                cut, overlap, next_skip = self._find_cut(text, start + SECTION)
                yield text[start:cut], skip
                start, skip = cut - overlap, next_skip
            text = text[start:]
        yield text, skip

    def _find_cut(self, text: str, near: int) -> tuple[int, int, int]:
        """A place that no token spans, and the overlap before it in characters and in tokens."""
        word_ends = (near + match.end() for match in re.finditer(r"\S(?=\s)", text[near : near + _CONTEXT]))
        for cut in chain(word_ends, range(near, near + _CONTEXT)):
            [before], [across] = (self._encode(text[cut - _CONTEXT : end]) for end in (cut, cut + _CONTEXT))
            if across[: len(before)] == before:
                return cut, _CONTEXT, len(before)
        return near, 0, 0


def _special_tokens(backend: tokenizers.Tokenizer) -> dict[str, int]:
    return {token.content: index for index, token in backend.get_added_tokens_decoder().items() if token.special}


def _break_special_spellings(backend: tokenizers.Tokenizer) -> None:
    """Splits them after one character, since a model that looks words up (T5's) would find "</s>" in its vocabulary."""
    if spellings := [f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in _special_tokens(backend)]:
        split = pre_tokenizers.Split(tokenizers.Regex("|".join(spellings)), "merged_with_previous")
        backend.pre_tokenizer = (
            pre_tokenizers.Sequence([backend.pre_tokenizer, split]) if backend.pre_tokenizer is not None else split
        )


def _named_id(backend: tokenizers.Tokenizer, settings: dict[str, Any], role: str) -> int | None:
    token, token_id = settings.get(f"{role}_token"), settings.get(f"{role}_token_id")
    if isinstance(token, dict):
        token = token.get("content")
    if isinstance(token, str) and (named_id := backend.token_to_id(token)) is not None:
        return named_id
    return token_id if isinstance(token_id, int) and token_id >= 0 and backend.id_to_token(token_id) else None


def _find_start_id(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> int | None:
    """BOS, else EOS, else CLS: as the settings name it, or else by its usual spelling."""
    for role in ("bos", "eos", "cls"):
        if (named_id := _named_id(backend, settings, role)) is not None:
            return named_id
    special = _special_tokens(backend)
    return next((special[token] for token in _USUAL_START_TOKENS if token in special), None)


def _find_stop_ids(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> list[int]:
    listed = settings.get("eos_token_id")
    ids = [*(listed if isinstance(listed, list) else [listed]), _named_id(backend, settings, "eos")]
    return [each for each in ids if isinstance(each, int) and each >= 0]


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is "bytes", a Hub model, a folder that holds tokenizer.json, or that file."""
    if name == "bytes":
        return ByteTokenizer()
    if is_hub_name(name):
        path = download(name, ["tokenizer.json", *_SETTINGS_FILES])
        name = at_revision(name, path.name)
    else:
        path = existing_path(name, "Data.tokenizer (unless it is 'bytes')")
    if path.is_dir():
        path /= "tokenizer.json"
    settings: dict[str, Any] = {}
    reading = path
    try:
        for reading in filter(Path.exists, map(path.with_name, _SETTINGS_FILES)):
            settings = json.loads(reading.read_bytes()) | settings
        reading = path
        return HuggingFaceTokenizer(name, path.read_text(encoding="utf-8-sig"), settings)
    except Exception as error:  # the library raises no narrower kind
        raise InputError(
            f"Cannot read {reading} as part of a tokenizer: {cause_of(error)}. "
            "Set Data.tokenizer to 'bytes', a Hub model, or a folder that holds a Hugging Face tokenizer.json."
        ) from error
