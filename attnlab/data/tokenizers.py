"""Text to ids and back: UTF-8 bytes, or any Hugging Face tokenizer.json."""

import copy
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np
import tokenizers
import xxhash
from jaxtyping import Int
from tokenizers import pre_tokenizers

from attnlab.data.locations import at_revision, download, existing_path, is_hub_name
from attnlab.data.special_tokens import find_end_ids, find_start_id, special_tokens
from attnlab.data.tokenizer_files import DEFINITION, DOWNLOADS, NOTES, TOKENIZER_CONFIG, TokenizerFiles, reading
from attnlab.errors import InputError, cause_of

type Ids = Int[np.ndarray, "tokens"]

# A long text is encoded in sections of about this many characters: the library needs over 100 bytes for each.
SECTION = 1 << 15
_OVERLAP = 256  # Neighbouring sections overlap by this many characters.
_SECTIONS_PER_BATCH = 32
_ADDED_START_TOKEN = "<|start|>"  # The spelling of the start token, where attnlab has to add one.


class Tokenizer(ABC):
    """Turns text into token ids and back. Encoding adds no special tokens, and text that spells one stays text.

    Attributes:
        start_id: The token that opens every document.
        end_id: EOS, or the start token if there is none.
        stop_ids: The tokens that end a generated text.
        fallback_ids: The tokens for single bytes, which spell whatever the vocabulary has no token for.
        fingerprint: A hash. Tokenizers with the same fingerprint give the same tokens.
        opens_prompts: Whether a prompt gets the start token, as a document does.
        is_pretrained: Whether it comes straight from a Hugging Face model, and not from a run.
        trained_length: The longest context at which a run has trained with it.
    """

    name: str
    vocab_size: int
    start_id: int
    end_id: int
    stop_ids: tuple[int, ...]
    special_ids: frozenset[int]
    fallback_ids: frozenset[int] = frozenset()
    fingerprint: str
    opens_prompts = True
    is_pretrained = False
    trained_length = 0

    def for_run(self, opens_prompts: bool, end_id: int, length: int) -> Self:
        """A copy of this tokenizer for a run that trains at that `length`, and ends documents with `end_id`."""
        tokenizer = copy.copy(self)
        tokenizer.opens_prompts = opens_prompts
        tokenizer.stop_ids = tuple(dict.fromkeys([*self.stop_ids, end_id]))
        tokenizer.trained_length = max(self.trained_length, length)
        return tokenizer

    def require_embedded(self, ids: Int[np.ndarray, "*shape"], table_size: int | None) -> None:
        """Raises if any of `ids` lies past the end of an embedding table with `table_size` rows.

        That can happen because a model may lack some of its tokenizer's tokens, such as one that was added for padding.
        """
        if table_size is None:
            return
        largest = int(ids.max(initial=0))
        if largest < table_size:
            return
        if largest == self.start_id:
            use = "Documents begin with"
        elif largest == self.end_id:
            use = "Documents end with"
        else:
            use = "The text has"
        [piece] = self.pieces([largest])
        raise InputError(
            f"{use} the token {piece!r}, whose id is {largest}, and the model's embedding table ends at id "
            f"{table_size - 1}. The tokenizer {self.name} has tokens that this model lacks."
        )

    def encode(self, text: str) -> Ids:
        """The ids of a text, without any special tokens."""
        return np.concatenate([np.empty(0, np.int32), *self.encode_stream([text])])

    def lost_share(self, text: str) -> float:
        """The fraction of the text's UTF-8 bytes that encoding and then decoding drops or changes.

        White space round the text does not count, since many decoders strip it, and nor does what a decoder adds.
        """
        round_trip = self.decode(self.encode(text))
        lost_characters = Counter(text.strip()) - Counter(round_trip)
        lost_bytes = sum(count * len(character.encode()) for character, count in lost_characters.items())
        return lost_bytes / max(len(text.encode()), 1)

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
    def in_hugging_face_form(self) -> "HuggingFaceTokenizer":
        """A tokenizer that gives the same ids, and is made of files that transformers reads."""

    def save(self, folder: Path) -> None:
        """Writes the files from which `load_tokenizer` makes this tokenizer again, offline."""
        files = TokenizerFiles(self.in_hugging_face_form().files)
        usage = {"opens_prompts": self.opens_prompts, "stop_ids": self.stop_ids, "trained_length": self.trained_length}
        files.put(NOTES, files.settings(NOTES) | usage)
        files.write(folder)


class ByteTokenizer(Tokenizer):
    """The ids 0 to 255 are the bytes of UTF-8, and 256 is the start token."""

    name = fingerprint = "bytes"
    vocab_size = 257
    start_id = end_id = 256
    stop_ids = (start_id,)
    special_ids = frozenset(stop_ids)

    @cached_property
    def byte_lengths(self) -> Int[np.ndarray, "vocabulary"]:
        return (np.arange(self.vocab_size) != self.start_id).astype(np.int32)

    def encode_batch(self, texts: Sequence[str]) -> tuple[Ids, Int[np.ndarray, "texts"]]:
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32)
        lengths = np.fromiter(map(len, encoded), np.int64)
        return ids, lengths

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        for chunk in chunks:
            for start in range(0, len(chunk), SECTION):
                ids, _ = self.encode_batch([chunk[start : start + SECTION]])
                yield ids

    def decode(self, ids: Ids | Sequence[int]) -> str:
        ids = np.asarray(ids)
        return ids[ids < self.start_id].astype(np.uint8).tobytes().decode(errors="replace")

    def pieces(self, ids: Ids | Sequence[int]) -> list[str]:
        def piece(token_id: int) -> str:
            if token_id >= self.start_id:
                return _ADDED_START_TOKEN
            return chr(token_id) if token_id < 128 else f"<{token_id:02X}>"

        return [piece(token_id) for token_id in np.asarray(ids).tolist()]

    def in_hugging_face_form(self) -> "HuggingFaceTokenizer":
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
        files = TokenizerFiles({DEFINITION: backend.to_str().encode()})
        files.put(TOKENIZER_CONFIG, {"bos_token": _ADDED_START_TOKEN})
        return HuggingFaceTokenizer(self.name, files)


class _Section(NamedTuple):
    """A part of a long text. Its first `repeated_tokens` are also the last tokens of the section before it."""

    text: str
    repeated_tokens: int


class _Cut(NamedTuple):
    """Where a section ends, and how much of the text before that position the next section repeats."""

    position: int
    overlap_characters: int
    overlap_tokens: int


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer that a tokenizer.json defines, run by the `tokenizers` library."""

    def __init__(self, name: str, files: TokenizerFiles) -> None:
        self.name = name
        self.files = files
        self.definition = files[DEFINITION].decode()  # The text of tokenizer.json, with any added start token.
        self._backend = tokenizers.Tokenizer.from_str(self.definition)
        start_id = find_start_id(self._backend, files)
        if start_id is None:
            self._backend.add_special_tokens([_ADDED_START_TOKEN])
            start_id = self._backend.get_vocab()[_ADDED_START_TOKEN]
            self.definition = self._backend.to_str()
        _encode_text_only(self._backend)
        end_ids = find_end_ids(self._backend, files) or [start_id]
        self.start_id = start_id
        self.end_id = end_ids[0]
        self.special_ids = frozenset(special_tokens(self._backend).values())
        if self._decodes_with("ByteFallback"):
            byte_ids = (self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
            self.fallback_ids = frozenset(token_id for token_id in byte_ids if token_id is not None)
        self.vocab_size = max(self._backend.get_vocab().values()) + 1

        notes = files.settings(NOTES)
        self.stop_ids = tuple(notes.get("stop_ids", end_ids))
        self.opens_prompts = notes.get("opens_prompts", True)
        self.trained_length = notes.get("trained_length", 0)
        fingerprint = fingerprint_of(start_id, self.definition)
        # An export may change the template of special tokens. That changes the file but none of a text's tokens, so
        # the export notes the original's fingerprint.
        self.fingerprint = notes.get("same_tokens_as", {}).get(fingerprint, fingerprint)

    @cached_property
    def byte_lengths(self) -> Int[np.ndarray, "vocabulary"]:
        lengths = np.zeros(self.vocab_size, np.int32)
        vocabulary = self._backend.get_vocab(with_added_tokens=False)
        ids = list(vocabulary.values())
        if self._decodes_with("ByteLevel"):  # Such a vocabulary spells each byte as one character.
            lengths[ids] = list(map(len, vocabulary))
        else:
            # Each token is decoded between two others, since decoders drop spaces at either end of a text.
            frame = self._backend.decode([self.start_id, self.start_id], skip_special_tokens=False)
            framed_tokens = [[self.start_id, token, self.start_id] for token in ids]
            framed_texts = self._backend.decode_batch(framed_tokens, skip_special_tokens=False)
            lengths[ids] = [len(text.encode()) - len(frame.encode()) for text in framed_texts]
            lengths[list(self.fallback_ids)] = 1
        for index, token in self._backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if token.special else len(token.content.encode())
        return lengths

    def encode_batch(self, texts: Sequence[str]) -> tuple[Ids, Int[np.ndarray, "texts"]]:
        rows = self._encode(*texts)
        ids = np.fromiter(chain.from_iterable(rows), np.int32)
        lengths = np.fromiter(map(len, rows), np.int64)
        return ids, lengths

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        for sections in batched(self._sections(chunks), _SECTIONS_PER_BATCH):
            rows = self._encode(*(section.text for section in sections))
            for section, ids in zip(sections, rows, strict=True):
                yield np.array(ids[section.repeated_tokens :], np.int32)

    def decode(self, ids: Ids | Sequence[int]) -> str:
        return self._backend.decode(np.asarray(ids).tolist())

    def pieces(self, ids: Ids | Sequence[int]) -> list[str]:
        # Each token is decoded after another one, since many decoders drop the first token's leading space.
        lead = self._backend.decode([self.start_id], skip_special_tokens=False)
        pairs = [[self.start_id, token] for token in np.asarray(ids).tolist()]
        return [text.removeprefix(lead) for text in self._backend.decode_batch(pairs, skip_special_tokens=False)]

    def in_hugging_face_form(self) -> "HuggingFaceTokenizer":
        return self

    def spelling(self, token_id: int) -> str:
        """The token as the vocabulary writes it."""
        return cast(str, self._backend.id_to_token(token_id))

    def template_adds_start(self) -> bool:
        """Whether transformers would put the start token before a text."""
        return self._backend.encode("a").ids[:1] == [self.start_id]

    def template_matches_prompts(self) -> bool:
        """Whether transformers would add the same special tokens to a prompt as attnlab does."""
        opening = [self.start_id] if self.opens_prompts else []
        return self._backend.encode("a").ids == [*opening, *self.encode("a")]

    def _decodes_with(self, step: str) -> bool:
        """Whether the decoder has a step of that type. The library shows a decoder's steps only in its JSON."""
        decoder = self._backend.decoder
        return decoder is not None and f'"type":"{step}"' in decoder.__getstate__().decode()

    def _encode(self, *texts: str) -> list[list[int]]:
        try:
            return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # The library raises plain Exceptions.
            raise InputError(f"The tokenizer {self.name} cannot encode this text: {cause_of(error)}.") from error

    def _sections(self, chunks: Iterable[str]) -> Iterator[_Section]:
        """Cuts a long text into overlapping sections that can be encoded separately.

        The overlap absorbs whatever a tokenizer does at the start of a text, such as adding a space.
        """
        text = ""
        repeated_tokens = 0
        for chunk in chunks:
            text += chunk
            start = 0
            # `_find_cut` needs some text after the section's end, to try cuts in.
            while len(text) - start > SECTION + 3 * _OVERLAP:
                cut = self._find_cut(text, start + SECTION)
                yield _Section(text[start : cut.position], repeated_tokens)
                start = cut.position - cut.overlap_characters
                repeated_tokens = cut.overlap_tokens
            text = text[start:]
        yield _Section(text, repeated_tokens)

    def _find_cut(self, text: str, near: int) -> _Cut:
        """Finds a position at or soon after `near` that no token spans. The ends of words are tried first."""
        word_ends = (near + match.end() for match in re.finditer(r"\S(?=\s)", text[near : near + _OVERLAP]))
        for position in chain(word_ends, range(near, near + _OVERLAP)):
            [ids_before] = self._encode(text[position - _OVERLAP : position])
            [ids_across] = self._encode(text[position - _OVERLAP : position + _OVERLAP])
            if ids_across[: len(ids_before)] == ids_before:
                return _Cut(position, overlap_characters=_OVERLAP, overlap_tokens=len(ids_before))
        return _Cut(near, overlap_characters=0, overlap_tokens=0)


def fingerprint_of(start_id: int, definition: str) -> str:
    return xxhash.xxh3_128_hexdigest(f"{start_id} {definition}".encode())


def _encode_text_only(backend: tokenizers.Tokenizer) -> None:
    """Turns off truncation, padding and BPE dropout, and makes text that spells a special token stay text."""
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    else:
        _break_special_spellings(backend)


def _break_special_spellings(backend: tokenizers.Tokenizer) -> None:
    """Splits any text that spells a special token after its first character.

    A model that looks whole words up, as T5's does, would otherwise still find "</s>" in its vocabulary.
    """
    first_characters = [f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in special_tokens(backend)]
    if not first_characters:
        return
    split = pre_tokenizers.Split(tokenizers.Regex("|".join(first_characters)), "merged_with_previous")
    if backend.pre_tokenizer is None:
        backend.pre_tokenizer = split
    else:
        backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, split])


def load_tokenizer(name: str) -> Tokenizer:
    """Loads the tokenizer `name`: "bytes", a Hub model, a folder that holds tokenizer.json, or that file."""
    if name == "bytes":
        return ByteTokenizer()
    if is_hub_name(name):
        path = download(name, DOWNLOADS)
        name = at_revision(name, path.name)  # The folder is named after the commit.
    else:
        path = existing_path(name, "Data.tokenizer (unless it is 'bytes')")
    if path.is_dir():
        path /= DEFINITION
    files = TokenizerFiles.read(path)
    with reading(path):
        return HuggingFaceTokenizer(name, files)
