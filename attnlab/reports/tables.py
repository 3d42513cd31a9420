"""Tables and JSON. In every format, users' text stays text."""

import csv
import dataclasses
import html
import io
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from tabulate import tabulate


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def text(self) -> str:
        return f"{self.title}\n{self._render('simple', str)}"

    def markdown(self) -> str:
        return f"## {self.title}\n\n{self._render('pipe', _escape_markdown)}"

    def html(self) -> str:
        return f"<h2>{html.escape(self.title)}</h2>\n{self._render('unsafehtml', html.escape)}"

    def csv(self) -> str:
        out = io.StringIO()
        csv.writer(out, lineterminator="\n").writerows([map(_csv_cell, row) for row in (self.header, *self.rows)])
        return out.getvalue()

    def _render(self, style: str, escape: Any) -> str:
        header, *rows = ([escape(_cell(value)) for value in row] for row in (self.header, *self.rows))
        align = ["left", *["right"] * (len(header) - 1)] if rows else None
        return tabulate(rows, header, tablefmt=style, disable_numparse=True, colalign=align)


def to_json(value: Any) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""
    loose = json.dumps(value, default=lambda array: np.asarray(array).tolist())
    return json.dumps(json.loads(loose, parse_constant=lambda _: None))


def _cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return "-" if math.isnan(value) else f"{value:,.0f}" if math.fabs(value) >= 1000 else f"{value:.3f}"
    return (
        f"{value:,}" if isinstance(value, int | np.integer) else " ".join(str("-" if value is None else value).split())
    )


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
