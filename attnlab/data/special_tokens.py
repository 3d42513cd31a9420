"""Which tokens of a Hugging Face tokenizer start a text, and which end one."""

import tokenizers

from attnlab.data.tokenizer_files import SPECIAL_TOKENS, TOKENIZER_CONFIG, Settings, TokenizerFiles

_USUAL_START_TOKENS = ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[CLS]")
_USUAL_END_TOKENS = ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>")


def special_tokens(backend: tokenizers.Tokenizer) -> dict[str, int]:
    return {token.content: index for index, token in backend.get_added_tokens_decoder().items() if token.special}


def find_start_id(backend: tokenizers.Tokenizer, files: TokenizerFiles) -> int | None:
    """BOS, else EOS, else CLS: as the settings name it, or else by its usual spelling."""
    settings = files.merged_settings()
    for role in ("bos", "eos", "cls"):
        if (named_id := _named_id(backend, settings, role)) is not None:
            return named_id
    return _usual_id(backend, _USUAL_START_TOKENS)


def find_end_ids(backend: tokenizers.Tokenizer, files: TokenizerFiles) -> list[int]:
    """The tokenizer's own EOS first, and then the other ids at which its model stops generating."""
    settings = files.merged_settings()
    if "added_tokens_decoder" not in files.settings(TOKENIZER_CONFIG):
        settings |= files.settings(SPECIAL_TOKENS)  # in this older layout, transformers lets the map decide
    candidates = [_named_id(backend, settings, "eos"), *listed_end_ids(settings)]
    ids = [each for each in candidates if _is_token(backend, each)] or [_usual_id(backend, _USUAL_END_TOKENS)]
    return [each for each in dict.fromkeys(ids) if each is not None]


def listed_end_ids(settings: Settings) -> list[int]:
    """A config's `eos_token_id`, which may be null, one id or a list."""
    listed = settings.get("eos_token_id")
    return listed if isinstance(listed, list) else [] if listed is None else [listed]


def _named_id(backend: tokenizers.Tokenizer, settings: Settings, role: str) -> int | None:
    token = settings.get(f"{role}_token")
    if isinstance(token, dict):
        token = token.get("content")
    if isinstance(token, str) and (named_id := backend.token_to_id(token)) is not None:
        return named_id
    token_id = settings.get(f"{role}_token_id")
    return token_id if _is_token(backend, token_id) else None


def _usual_id(backend: tokenizers.Tokenizer, spellings: tuple[str, ...]) -> int | None:
    special = special_tokens(backend)
    return next((special[token] for token in spellings if token in special), None)


def _is_token(backend: tokenizers.Tokenizer, token_id: object) -> bool:
    return isinstance(token_id, int) and token_id >= 0 and bool(backend.id_to_token(token_id))
