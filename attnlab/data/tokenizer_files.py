"""The files that make up a Hugging Face tokenizer, kept as they were read so that a run and an export lose nothing.

Only JSON and chat templates are read. A template is copied, and never rendered.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attnlab.errors import InputError, cause_of

type Settings = dict[str, Any]

DEFINITION = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
GENERATION_CONFIG = "generation_config.json"
CONFIG = "config.json"
BASE_CONFIG = "base_config.json"  # A copy of the config.json of the model that the tokenizer came with.
NOTES = "attnlab.json"  # What attnlab knows of the tokenizer, and transformers has no setting for.

# Where several of these name a special token, the first decides.
_SETTINGS_FILES = (TOKENIZER_CONFIG, SPECIAL_TOKENS, GENERATION_CONFIG, BASE_CONFIG)
# The files beside tokenizer.json that belong to the tokenizer.
_COMPANIONS = (
    *_SETTINGS_FILES,
    NOTES,
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
DOWNLOADS = [DEFINITION, CONFIG, *_COMPANIONS]


class TokenizerFiles(dict[str, bytes]):
    """The content of each file, by its path within the tokenizer's folder."""

    @classmethod
    def read(cls, definition: Path) -> "TokenizerFiles":
        """Reads `definition`, which is a tokenizer.json under any name, and the tokenizer's other files beside it."""
        folder = definition.parent
        paths = {path.relative_to(folder).as_posix(): path for path in _companions(folder)}
        if (folder / CONFIG).exists():
            paths.setdefault(BASE_CONFIG, folder / CONFIG)
        files = cls()
        with reading(definition):
            files[DEFINITION] = definition.read_text(encoding="utf-8-sig").encode()
        for name, path in paths.items():
            with reading(path):
                files[name] = path.read_bytes()
                if name.endswith(".json"):
                    files.settings(name)  # Parsing it now reports a damaged file while its path is known.
        if BASE_CONFIG in files and "model_type" not in files.settings(BASE_CONFIG):
            # This may be any other program's config.json, so only its token ids are kept.
            files.put(BASE_CONFIG, token_ids(files.settings(BASE_CONFIG)))
        return files

    def write(self, folder: Path) -> None:
        """Writes the files. Those of an earlier tokenizer are deleted first, or they would be read as this one's."""
        for path in _companions(folder):
            path.unlink()
        for name, content in self.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def settings(self, name: str) -> Settings:
        """The contents of one JSON file, or an empty dict if there is no such file."""
        return dict(json.loads(self.get(name, b"{}")))

    def put(self, name: str, settings: Settings) -> None:
        """Sets the contents of one JSON file. If it already has these settings, its bytes stay as they are."""
        if settings != self.settings(name):
            self[name] = (json.dumps(settings, indent=2) + "\n").encode()

    def merged_settings(self) -> Settings:
        """The settings of all the files that may name special tokens. The earlier of `_SETTINGS_FILES` wins."""
        merged: Settings = {}
        for name in reversed(_SETTINGS_FILES):
            merged |= self.settings(name)
        return merged


def token_ids(settings: Settings) -> Settings:
    """The special token ids among a model's settings. They hold for any model with the same tokenizer."""
    return {key: settings[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in settings}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read or parse one of a tokenizer's files into a message that names it."""
    try:
        yield
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise InputError(
            f"Cannot read {path} as part of a tokenizer: {cause_of(error)}. "
            "Set Data.tokenizer to 'bytes', a Hub model, or a folder that holds a Hugging Face tokenizer.json."
        ) from error


def _companions(folder: Path) -> list[Path]:
    return [path for pattern in _COMPANIONS for path in sorted(folder.glob(pattern))]
