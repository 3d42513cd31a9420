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
    caption: Sequence[str] = ()  # sentences under the title, which say what the numbers were computed from

    def text(self) -> str:
        return "\n".join([self.title, *self._caption(str), self._render("simple", str)])

    def markdown(self) -> str:
        caption = "\n".join(self._caption(escape_markdown))
        return "\n\n".join(filter(None, [f"## {self.title}", caption, self._render("pipe", escape_markdown)]))

    def html(self) -> str:
        caption = f"<p>{'<br>'.join(self._caption(html.escape))}</p>\n" if self.caption else ""
        return f"<h2>{html.escape(self.title)}</h2>\n{caption}{self._render('unsafehtml', html.escape)}"

    def csv(self) -> str:
        out = io.StringIO()
        csv.writer(out, lineterminator="\n").writerows([map(_csv_cell, row) for row in (self.header, *self.rows)])
        return out.getvalue()

    def _caption(self, escape: Any) -> list[str]:
        return [escape(_cell(line)) for line in self.caption]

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


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
