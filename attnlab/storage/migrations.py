"""Brings a model.json of an earlier format up to the present one. This is done on reading, in memory.

A migration gives each setting that has since been added the value that keeps the run's results as they were.
"""

from typing import Any

from attnlab.storage.descriptions import LAYER, OBJECT

type Manifest = dict[str, Any]

FORMAT_VERSION = 2


def migrated(manifest: Manifest) -> Manifest:
    return _from_format_1(manifest) if manifest["format_version"] == 1 else manifest


def _from_format_1(manifest: Manifest) -> Manifest:
    model = manifest["model"]
    return manifest | {
        "model": model | {"sink_positions": "text" if _may_have_sinks(model) else "cache"},
        "data": manifest["data"] | {"splitting": "documents"},
        "objective": manifest["objective"] | {"document_end": "start"},
        "sources": {},  # the user's code was not recorded
        "schedule_steps": None,  # nor whether STEPS was raised on the way
    }


def _may_have_sinks(described: Any) -> bool:
    """A user's own pattern or layer, which is named with its module, may make a window with sinks by itself."""
    if isinstance(described, list):
        return any(map(_may_have_sinks, described))
    if not isinstance(described, dict):
        return False
    name = described.get(OBJECT) or described.get(LAYER) or ""
    return "." in name or bool(described.get("sinks")) or _may_have_sinks(list(described.values()))
