"""The tokenizer's files in an export. They are the ones that were read, changed only where transformers would
otherwise read a prompt, or stop a text, differently from attnlab."""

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
_FOLLOWS_THE_FILE = "PreTrainedTokenizerFast"


def exported_files(tokenizer: HuggingFaceTokenizer, config: Settings, has_base: bool) -> TokenizerFiles:
    """`config` is the export's config.json. `has_base` tells that the model comes from the tokenizer's own model."""
    files = TokenizerFiles(tokenizer.files)
    base_config = files.settings(BASE_CONFIG)
    settings = _tokenizer_config(tokenizer)
    definition = tokenizer.definition
    if not (tokenizer.is_pretrained or tokenizer.template_matches_prompts()):
        definition = _with_prompt_template(tokenizer)
        settings |= {"add_bos_token": tokenizer.opens_prompts, "add_eos_token": False}
    length = config.get("max_position_embeddings", 0)
    if has_base and length > base_config.get("max_position_embeddings", length):
        settings["model_max_length"] = max(length, settings.get("model_max_length") or 0)
    files[DEFINITION] = definition.encode()
    files.put(TOKENIZER_CONFIG, settings)

    generation = files.settings(GENERATION_CONFIG)
    if base_config and not has_base:
        generation = token_ids(generation)  # the sampling settings of another model mean nothing for this one
    if GENERATION_CONFIG in files or not has_base:  # without this file, transformers takes its settings from the config
        files.put(GENERATION_CONFIG, with_stop_ids(generation, tokenizer))

    files.pop(BASE_CONFIG, None)
    files.pop(NOTES, None)
    if (fingerprint := fingerprint_of(tokenizer.start_id, definition)) != tokenizer.fingerprint:
        files.put(NOTES, {"same_tokens_as": {fingerprint: tokenizer.fingerprint}})
    return files


def with_stop_ids(settings: Settings, tokenizer: HuggingFaceTokenizer) -> Settings:
    """The settings of a model or of its generation, with every id at which attnlab stops."""
    listed = listed_end_ids(settings)
    if missing := [each for each in tokenizer.stop_ids if each not in listed]:
        ids = [*listed, *missing]
        return settings | {"eos_token_id": ids if len(ids) > 1 else ids[0]}
    return settings


def _tokenizer_config(tokenizer: HuggingFaceTokenizer) -> Settings:
    settings = tokenizer.files.settings(TOKENIZER_CONFIG) | {"tokenizer_class": _FOLLOWS_THE_FILE}
    settings.pop("auto_map", None)  # it names code, which is not copied
    named = tokenizer.files.merged_settings()
    if not named.get("eos_token"):
        settings["eos_token"] = tokenizer.spelling(tokenizer.end_id)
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
