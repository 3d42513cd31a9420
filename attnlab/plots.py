"""Matplotlib figures that training, evaluation and reports share."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter


def head_grid(layers: Sequence[str], panels: Mapping[str, Sequence[Float[np.ndarray, "heads"] | None]]) -> Figure:
    """A heat map of layers by heads for each panel. A layer's missing values and missing heads are left blank."""
    figure = Figure(figsize=(4 * len(panels), 1.4 + 0.25 * len(layers)), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        grid = np.full((len(rows), max((len(row) for row in rows if row is not None), default=1)), np.nan)
        for index, row in enumerate(rows):
            if row is not None:
                grid[index, : len(row)] = row
        figure.colorbar(axes.imshow(grid, aspect="auto", vmin=grid[np.isfinite(grid)].min(initial=0)))
        axes.set(title=title, xlabel="head", yticks=range(len(layers)), yticklabels=layers)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


class Curve(NamedTuple):
    label: str
    x: Any
    y: Any
    spread: Any = None


def curves(lines: Sequence[Curve], x_label: str, y_label: str, log_x: bool = False) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes, handles = figure.subplots(), []
    for line in lines:
        y = np.asarray(line.y, float)
        handles += axes.plot(line.x, y, marker="o" if len(y) < 20 else None, markersize=4)
        axes.update_datalim([(x, 0) for x in line.x], updatey=False)  # a log axis needs a range, even with no values
        if line.spread is not None:
            axes.fill_between(line.x, y - line.spread, y + line.spread, color=handles[-1].get_color(), alpha=0.2, lw=0)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if log_x:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if len(lines) > 1:
        legend = figure.legend(handles, [line.label for line in lines], loc="outside right upper", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a name may hold dollar signs
    return figure


def to_pixels(figure: Figure) -> UInt8[np.ndarray, "height width 3"]:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def to_png(figure: Figure) -> bytes:
    figure.savefig(out := io.BytesIO(), format="png", dpi=130)
    return out.getvalue()
