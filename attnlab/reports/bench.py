"""The tables and plots of `attnlab bench`."""

from __future__ import annotations

import platform
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import jax

from attnlab.plots import Curve, curves
from attnlab.reports.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HEADINGS = {
    "forward_ms": "forward, ms",
    "both_ms": "with backward, ms",
    "tflops": "TFLOP/s",
    "temporary_mb": "temporary, MB",
    "peak_mb": "peak, MB",
    "step_ms": "step, ms",
    "tokens_per_second": "tokens/s",
    "model_tflops": "model TFLOP/s",
    "mfu": "MFU",
    "batch_tokens_per_second": "batches, tokens/s",
    "prefill_ms": "prefill, ms",
    "decode_tokens_per_second": "decoding, tokens/s",
    "same_tokens": "same tokens",
    "text_mb": "text, MB",
    "tokenising_mb_per_second": "tokenising, MB/s",
}


def machine() -> dict[str, Any]:
    """The device and the versions that a timing was taken with."""
    versions = {name: version(name) for name in ("attnlab", "jax", "flax")}
    return {"device": jax.devices()[0].device_kind, "python": platform.python_version(), **versions}


def table(title: str, rows: list[dict[str, Any]]) -> Table:
    """A table with a column for each key that any of the rows has."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    header = [HEADINGS.get(column, column) for column in columns]
    return Table(title, header, [[row.get(column) for column in columns] for row in rows])


def as_text(results: dict[str, Any]) -> str:
    """A table for each part of the results, which is one row or a list of rows."""
    tables = [table(name.capitalize(), rows if isinstance(rows, list) else [rows]) for name, rows in results.items()]
    return "\n\n".join(each.text() for each in tables)


def figures(attention: list[dict[str, Any]]) -> dict[str, Figure]:
    """Time and memory against the length, with a line for each variant."""

    def against_length(measure: str) -> Figure:
        lines: dict[str, Curve] = {}
        for row in attention:
            line = lines.setdefault(row["variant"], Curve(row["variant"], [], []))
            line.x.append(row["length"])
            line.y.append(row[measure])
        figure = curves(list(lines.values()), "tokens", HEADINGS[measure], log_x=True)
        figure.axes[0].set_yscale("log")
        return figure

    return {"time": against_length("both_ms"), "memory": against_length("peak_mb")}
