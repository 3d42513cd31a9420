"""Which tokens of a Hugging Face tokenizer start a text, and which end one."""

import tokenizers

from attnlab.data.tokenizer_files import SPECIAL_TOKENS, TOKENIZER_CONFIG, Settings, TokenizerFiles

_USUAL_START_TOKENS = ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[CLS]")
_USUAL_END_TOKENS = ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>")


def special_tokens(backend: tokenizers.Tokenizer) -> dict[str, int]:
    """The id of each special token, by its spelling."""
    return {token.content: index for index, token in backend.get_added_tokens_decoder().items() if token.special}


def find_start_id(backend: tokenizers.Tokenizer, files: TokenizerFiles) -> int | None:
    """The token to open each document with, or None if the tokenizer has none that serves.

    It is the BOS, EOS or CLS token that the settings name, in that order, or else one with a usual spelling.
    """
    settings = files.merged_settings()
    for role in ("bos", "eos", "cls"):
        if (named_id := _named_id(backend, settings, role)) is not None:
            return named_id
    return _usual_id(backend, _USUAL_START_TOKENS)


def find_end_ids(backend: tokenizers.Tokenizer, files: TokenizerFiles) -> list[int]:
    """The tokenizer's own EOS, followed by the other ids at which its model stops generating. It may be empty."""
    settings = files.merged_settings()
    if "added_tokens_decoder" not in files.settings(TOKENIZER_CONFIG):
        # This is the older layout, in which transformers lets special_tokens_map.json override the other files.
        settings |= files.settings(SPECIAL_TOKENS)
    candidates = [_named_id(backend, settings, "eos"), *listed_end_ids(settings)]
    ids = [token_id for token_id in candidates if _is_token(backend, token_id)]
    if not ids:
        ids = [_usual_id(backend, _USUAL_END_TOKENS)]
    return [token_id for token_id in dict.fromkeys(ids) if token_id is not None]


def listed_end_ids(settings: Settings) -> list[int]:
    """A config's `eos_token_id` as a list. The config may have null, one id or a list."""
    listed = settings.get("eos_token_id")
    if listed is None:
        return []
    return listed if isinstance(listed, list) else [listed]


def _named_id(backend: tokenizers.Tokenizer, settings: Settings, role: str) -> int | None:
    """The token that the settings give for a role such as "bos", by its spelling or else by its id."""
    token = settings.get(f"{role}_token")
    if isinstance(token, dict):
        token = token.get("content")
    if isinstance(token, str) and (named_id := backend.token_to_id(token)) is not None:
        return named_id
    token_id = settings.get(f"{role}_token_id")
    return token_id if _is_token(backend, token_id) else None


def _usual_id(backend: tokenizers.Tokenizer, spellings: tuple[str, ...]) -> int | None:
    """The first of `spellings` that is a special token of this tokenizer."""
    special = special_tokens(backend)
    return next((special[token] for token in spellings if token in special), None)


def _is_token(backend: tokenizers.Tokenizer, token_id: object) -> bool:
    return isinstance(token_id, int) and token_id >= 0 and bool(backend.id_to_token(token_id))
