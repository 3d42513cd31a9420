"""The tokenizer's files in an export.

They are the files that were read. They are changed only where transformers would otherwise tokenise a prompt, or stop a
generated text, differently from attnlab.
"""

import tokenizers

from attnlab.data.special_tokens import listed_end_ids
from attnlab.data.tokenizer_files import (
    BASE_CONFIG,
    DEFINITION,
    GENERATION_CONFIG,
    NOTES,
    TOKENIZER_CONFIG,
    Settings,
    TokenizerFiles,
    token_ids,
)
from attnlab.data.tokenizers import HuggingFaceTokenizer, fingerprint_of

# A model's own class, such as LlamaTokenizer, takes the vocabulary from tokenizer.json and applies rules of its own.
# This class does exactly what the file says.
_GENERIC_TOKENIZER_CLASS = "PreTrainedTokenizerFast"


def exported_files(tokenizer: HuggingFaceTokenizer, config: Settings, has_base: bool) -> TokenizerFiles:
    """The files to write for this tokenizer, beside the config.json `config`.

    `has_base` says that the exported model was loaded or tuned from the model that the tokenizer came with.
    """
    files = TokenizerFiles(tokenizer.files)
    base_config = files.settings(BASE_CONFIG)

    settings = _tokenizer_config(tokenizer)
    definition = tokenizer.definition
    if not tokenizer.is_pretrained and not tokenizer.template_matches_prompts():
        definition = _with_prompt_template(tokenizer)
        settings |= {"add_bos_token": tokenizer.opens_prompts, "add_eos_token": False}
    length = config.get("max_position_embeddings", 0)
    if has_base and length > base_config.get("max_position_embeddings", length):
        settings["model_max_length"] = max(length, settings.get("model_max_length") or 0)
    files[DEFINITION] = definition.encode()
    files.put(TOKENIZER_CONFIG, settings)

    generation = files.settings(GENERATION_CONFIG)
    if base_config and not has_base:
        generation = token_ids(generation)  # The sampling settings of another model mean nothing for this one.
    # Without this file, transformers takes a base's settings from config.json, and a new file would hide them.
    if GENERATION_CONFIG in files or not has_base:
        files.put(GENERATION_CONFIG, with_stop_ids(generation, tokenizer))

    # These two files are attnlab's own. An export needs only a note, if its tokenizer.json has changed, that it still
    # gives the same tokens as the original.
    files.pop(BASE_CONFIG, None)
    files.pop(NOTES, None)
    fingerprint = fingerprint_of(tokenizer.start_id, definition)
    if fingerprint != tokenizer.fingerprint:
        files.put(NOTES, {"same_tokens_as": {fingerprint: tokenizer.fingerprint}})
    return files


def with_stop_ids(settings: Settings, tokenizer: HuggingFaceTokenizer) -> Settings:
    """A config or a generation config, with its `eos_token_id` extended to every id at which attnlab stops."""
    listed = listed_end_ids(settings)
    missing = [token_id for token_id in tokenizer.stop_ids if token_id not in listed]
    if not missing:
        return settings
    ids = [*listed, *missing]
    return settings | {"eos_token_id": ids if len(ids) > 1 else ids[0]}


def _tokenizer_config(tokenizer: HuggingFaceTokenizer) -> Settings:
    """The export's tokenizer_config.json, which names the start and end tokens if the original files do not."""
    settings = tokenizer.files.settings(TOKENIZER_CONFIG) | {"tokenizer_class": _GENERIC_TOKENIZER_CLASS}
    settings.pop("auto_map", None)  # It names code, which is not copied.
    named = tokenizer.files.merged_settings()
    if not named.get("eos_token"):
        settings["eos_token"] = tokenizer.spelling(tokenizer.end_id)
    # A BOS that is explicitly null stays null, as long as there is an EOS to serve as the start token.
    if "bos_token" not in named or not (named["bos_token"] or named.get("eos_token")):
        settings["bos_token"] = tokenizer.spelling(tokenizer.start_id)
    return settings


def _with_prompt_template(tokenizer: HuggingFaceTokenizer) -> str:
    """A tokenizer.json that adds the start token if attnlab's prompts get it, and adds nothing else."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    opening = ["start"] if tokenizer.opens_prompts else []
    start = {"id": "start", "ids": [tokenizer.start_id], "tokens": [tokenizer.spelling(tokenizer.start_id)]}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*opening, "$A"], pair=[*opening, "$A", *opening, "$B:1"], special_tokens=[start]
    )
    return backend.to_str()
