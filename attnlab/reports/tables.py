"""Tables and JSON. Every format escapes the user's text, so that it is never read as markup or a formula."""

import csv
import dataclasses
import html
import io
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

type Escape = Callable[[str], str]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table that can be written as text, Markdown, HTML or CSV. A cell of None or NaN is shown as a dash."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: Sequence[str] = ()  # sentences under the title, which say what the numbers were computed from

    def text(self) -> str:
        return "\n".join([self.title, *self._caption(str), self._render("simple", str)])

    def markdown(self) -> str:
        caption = "\n".join(self._caption(escape_markdown))
        paragraphs = [f"## {self.title}", caption, self._render("pipe", escape_markdown)]
        return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)

    def html(self) -> str:
        caption = f"<p>{'<br>'.join(self._caption(html.escape))}</p>\n" if self.caption else ""
        return f"<h2>{html.escape(self.title)}</h2>\n{caption}{self._render('unsafehtml', html.escape)}"

    def csv(self) -> str:
        file = io.StringIO()
        writer = csv.writer(file, lineterminator="\n")
        for row in (self.header, *self.rows):
            writer.writerow([_csv_cell(value) for value in row])
        return file.getvalue()

    def _caption(self, escape: Escape) -> list[str]:
        return [escape(_as_text(line)) for line in self.caption]

    def _render(self, style: str, escape: Escape) -> str:
        header = [escape(_as_text(heading)) for heading in self.header]
        rows = [[escape(_as_text(value)) for value in row] for row in self.rows]
        alignment = ["left"] + ["right"] * (len(header) - 1)
        return tabulate(rows, header, tablefmt=style, disable_numparse=True, colalign=alignment if rows else None)


def to_json(value: Any) -> str:
    """Strict JSON, in which arrays become lists and a number that is not finite becomes null."""
    with_nans = json.dumps(value, default=lambda array: np.asarray(array).tolist())
    return json.dumps(json.loads(with_nans, parse_constant=lambda _: None))


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def _as_text(value: Any) -> str:
    """A value on one line."""
    if value is None:
        return "-"
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return "-"
        return f"{value:,.0f}" if math.fabs(value) >= 1000 else f"{value:.3f}"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return " ".join(str(value).split())


def _csv_cell(value: Any) -> Any:
    """Puts a quote before text that starts like a formula, which a spreadsheet would otherwise run."""
    looks_like_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if looks_like_formula else value
