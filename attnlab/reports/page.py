"""The viewer's HTML file: its template, with the data inside."""

import base64
import dataclasses
import html
import json
import os
import string
import zlib
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt32

from attnlab.evaluation.links import Links

WEIGHT_BITS = 13  # A link takes 32 bits. These hold its weight, and the others its key's index.


@dataclasses.dataclass(frozen=True)
class Page:
    """One HTML file that needs no network. As a notebook cell's value, it shows itself."""

    html: str = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike) -> Path:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self.html, encoding="utf-8")
        return file

    def _repr_html_(self) -> str:
        style = "width:100%;height:860px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def render(title: str, data: dict[str, Any]) -> Page:
    """Fills the template with the styles, the scripts and the data. Arrays in the data are compressed."""

    def asset(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")

    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"), default=_compress)
    text = text.replace("<", "\\u003c")  # so that no token can end the script element that holds the data
    script = "\n".join(map(asset, ("viewer_data.js", "viewer_text.js", "viewer.js")))
    template = string.Template(asset("viewer.html"))
    return Page(template.substitute(title=html.escape(title), style=asset("viewer.css"), data=text, script=script))


def pack(links: Links) -> UInt32[np.ndarray, "heads queries top_k"]:
    """Each link as one integer, or 0 if it has no weight. Storing square roots gives small weights finer steps."""
    roots = np.rint(np.sqrt(np.clip(links.weights, 0, 1)) * (2**WEIGHT_BITS - 1)).astype(np.uint32)
    packed = (np.asarray(links.keys, np.uint32) << WEIGHT_BITS) | roots
    return np.where(roots > 0, packed, 0).astype("<u4")


def _compress(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.tobytes(), 3)).decode()
