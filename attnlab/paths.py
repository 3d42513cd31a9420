"""Where attnlab keeps files that it can make again."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file, under $ATTNLAB_CACHE or ~/.cache/attnlab."""
    return Path(os.environ.get("ATTNLAB_CACHE") or "~/.cache/attnlab").expanduser() / kind
