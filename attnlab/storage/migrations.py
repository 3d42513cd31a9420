"""Brings a model.json of an earlier format up to the present one. This is done on reading, in memory.

A migration gives each setting that has since been added the value that keeps the run's results as they were.
"""

from collections.abc import Iterator
from typing import Any

from attnlab.storage.descriptions import LAYER, OBJECT

type Manifest = dict[str, Any]

FORMAT_VERSION = 2


def migrated(manifest: Manifest) -> Manifest:
    return _from_format_1(manifest) if manifest["format_version"] == 1 else manifest


def _from_format_1(manifest: Manifest) -> Manifest:
    model = manifest["model"]
    return manifest | {
        "format_version": 2,
        "model": model | {"sink_positions": "text" if _may_have_sinks(model) else "cache"},
        "data": manifest["data"] | {"splitting": "documents"},
        "objective": manifest["objective"] | {"document_end": "start"},
        "optimizer": manifest["optimizer"] | {"trains": "variables" if _has_own_layer(model) else "params"},
        "protected_steps": None,  # Any of its checkpoints may be the base of adapters that have no copy of it.
        "sources": {},  # Format 1 did not record the user's code.
        "schedule_steps": None,  # Nor did it record whether STEPS was raised on the way.
    }


def _may_have_sinks(model: Any) -> bool:
    """A user's own pattern or layer, which is named with its module, may make a window with sinks by itself."""
    has_sinks = any(each.get("sinks") for each in _descriptions(model))
    has_own_pattern = any("." in each.get(OBJECT, "") for each in _descriptions(model))
    return has_sinks or has_own_pattern or _has_own_layer(model)


def _has_own_layer(model: Any) -> bool:
    return any(LAYER in each for each in _descriptions(model))


def _descriptions(described: Any) -> Iterator[dict[str, Any]]:
    """Yields a described object, and every one that is nested in it."""
    if isinstance(described, dict):
        yield described
        described = list(described.values())
    if isinstance(described, list):
        for each in described:
            yield from _descriptions(each)
