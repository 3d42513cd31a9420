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
BASE_CONFIG = "base_config.json"  # a copy of the config.json of the model that the tokenizer came with
NOTES = "attnlab.json"  # what attnlab knows of the tokenizer, and transformers has no setting for

# Where several of these name a special token, the first decides.
_SETTINGS_FILES = (TOKENIZER_CONFIG, SPECIAL_TOKENS, GENERATION_CONFIG, BASE_CONFIG)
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
        """`definition` is a tokenizer.json under any name. The other files lie beside it."""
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
                    files.settings(name)  # a damaged file is reported here, where its path is known
        if BASE_CONFIG in files and "model_type" not in files.settings(BASE_CONFIG):
            files.put(BASE_CONFIG, token_ids(files.settings(BASE_CONFIG)))  # it may be any program's config.json
        return files

    def write(self, folder: Path) -> None:
        """Replaces any tokenizer that the folder held, whose leftover files would be read as part of this one."""
        for path in _companions(folder):
            path.unlink()
        for name, content in self.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def settings(self, name: str) -> Settings:
        """What one JSON file holds, or nothing if there is no such file."""
        return dict(json.loads(self.get(name, b"{}")))

    def put(self, name: str, settings: Settings) -> None:
        """A file that already has these settings keeps its very bytes."""
        if settings != self.settings(name):
            self[name] = (json.dumps(settings, indent=2) + "\n").encode()

    def merged_settings(self) -> Settings:
        return {key: value for name in reversed(_SETTINGS_FILES) for key, value in self.settings(name).items()}


def token_ids(settings: Settings) -> Settings:
    """Those settings of a model that hold for any model with the same tokenizer."""
    return {key: settings[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in settings}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the tokenizers library raises no narrower kind
        raise InputError(
            f"Cannot read {path} as part of a tokenizer: {cause_of(error)}. "
            "Set Data.tokenizer to 'bytes', a Hub model, or a folder that holds a Hugging Face tokenizer.json."
        ) from error


def _companions(folder: Path) -> list[Path]:
    return [path for pattern in _COMPANIONS for path in sorted(folder.glob(pattern))]
