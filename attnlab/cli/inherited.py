"""A stored model's settings as gin bindings, for a run that starts from it to build on."""

from typing import Any

from attnlab.cli.gin_files import Binding, Reference
from attnlab.models.config import COMPUTE_SETTINGS
from attnlab.storage.descriptions import LAYER, OBJECT, describe
from attnlab.storage.stored import StoredModel

_NOT_INHERITED = (*COMPUTE_SETTINGS, "sink_positions")  # the last is inherited only by a run that has not begun


def inherited_bindings(stored: StoredModel) -> list[Binding]:
    bindings = [Binding("", "Data", "tokenizer", stored.tokenizer_name(), stored.name)]
    seen: dict[str, list[Any]] = {}  # a class's second distinct instance needs a scope

    def bind(described: Any) -> Any:
        if isinstance(described, list):
            return list(map(bind, described))
        if not isinstance(described, dict) or not (name := described.get(OBJECT) or described.get(LAYER)):
            return described
        if new := described not in (instances := seen.setdefault(name, [])):
            instances.append(described)
        scope = f"inherited_{index}" if (index := instances.index(described)) else ""
        for key, value in described.items() if new else ():
            if key not in (OBJECT, LAYER) and not (name == "Model" and key in _NOT_INHERITED):
                bindings.append(Binding(scope, name, key, bind(value), stored.name))
        return Reference(scope, name, called=OBJECT in described)

    bind(describe(stored.merged_config()))
    return bindings
