"""A stored model's settings as gin bindings, for a run that starts from it to build on."""

from typing import Any

from attnlab.cli.gin_files import Binding, Reference
from attnlab.models.config import COMPUTE_SETTINGS
from attnlab.storage.descriptions import OBJECT, class_name, describe, settings_in
from attnlab.storage.stored import StoredModel

# `sink_positions` is inherited later, by the plan, and only if the run has not begun.
_NOT_INHERITED = {f"Model.{name}" for name in (*COMPUTE_SETTINGS, "sink_positions")}


def inherited_bindings(stored: StoredModel) -> list[Binding]:
    """The bindings that describe the model, without any adapters, and name its tokenizer."""
    bindings = [Binding("", "Data", "tokenizer", stored.tokenizer_name(), stored.name)]
    instances_by_class: dict[str, list[Any]] = {}

    def as_gin_value(described: Any) -> Any:
        """An object becomes a reference, and its settings are added to `bindings`."""
        if isinstance(described, list):
            return [as_gin_value(each) for each in described]
        if (name := class_name(described)) is None:
            return described
        instances = instances_by_class.setdefault(name, [])
        is_new = described not in instances
        if is_new:
            instances.append(described)
        index = instances.index(described)
        scope = f"inherited_{index}" if index else ""  # scopes tell a class's further instances from its first
        if is_new:
            for key, value in settings_in(described).items():
                if f"{name}.{key}" not in _NOT_INHERITED:
                    bindings.append(Binding(scope, name, key, as_gin_value(value), stored.name))
        return Reference(scope, name, called=OBJECT in described)

    as_gin_value(describe(stored.merged_config()))
    return bindings
