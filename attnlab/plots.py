"""Matplotlib figures that training, evaluation and reports share.

Importing matplotlib is slow, so it happens only when a figure is made.
"""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_MARKERS = 20  # a curve with fewer points than this marks each of them


class Curve(NamedTuple):
    """One line of a plot. A value of NaN or None in `y` leaves a gap."""

    label: str
    x: Any
    y: Any
    spread: Any = None  # half the height of a band round the line

    @property
    def has_values(self) -> bool:
        return bool(np.isfinite(np.asarray(self.y, float)).any())


def new_figure(width: float, height: float, **options: Any) -> Figure:
    """An empty figure of that size in inches. The options are those of matplotlib's `Figure`."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), **options)


def head_grid(layers: Sequence[str], panels: Mapping[str, Sequence[Float[np.ndarray, "heads"] | None]]) -> Figure:
    """A heat map of layers by heads for each panel. A layer's missing values and missing heads are left blank.

    Args:
        layers: the label of each row.
        panels: by title, each layer's values, or None for a layer that has none.
    """
    figure = new_figure(4 * len(panels), 1.4 + 0.25 * len(layers), layout="constrained")
    for column, (title, rows) in enumerate(panels.items()):
        grid = _as_grid(rows)
        lowest = grid[np.isfinite(grid)].min(initial=0)  # the scale starts at 0, unless a value is negative
        axes = figure.add_subplot(1, len(panels), column + 1)
        figure.colorbar(axes.imshow(grid, aspect="auto", vmin=lowest))
        axes.set(title=title, xlabel="head", yticks=range(len(layers)), yticklabels=layers)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    return figure


def curves(lines: Sequence[Curve], x_label: str, y_label: str, log_x: bool = False, legend: bool = True) -> Figure:
    """A line plot. A curve without values keeps its colour, so that plots agree, but it is not in the legend."""
    figure = new_figure(6.4, 3.6, layout="constrained")
    axes = figure.subplots()
    handles = []
    labels = []
    for line in lines:
        y = np.asarray(line.y, float)
        [handle] = axes.plot(line.x, y, marker="o" if len(y) < _MOST_MARKERS else None, markersize=4)
        axes.update_datalim([(x, 0) for x in line.x], updatey=False)  # a log axis needs a range, even with no values
        if line.spread is not None:
            axes.fill_between(line.x, y - line.spread, y + line.spread, color=handle.get_color(), alpha=0.2, lw=0)
        if line.has_values:
            handles.append(handle)
            labels.append(line.label)

    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if log_x:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:,.0f}")
    if legend and handles:
        for text in figure.legend(handles, labels, loc="outside right upper", frameon=False).get_texts():
            text.set_parse_math(False)  # a name may hold dollar signs
    return figure


def to_pixels(figure: Figure) -> UInt8[np.ndarray, "height width 3"]:
    """The figure as an RGB image, as TensorBoard takes it."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def to_png(figure: Figure) -> bytes:
    """The figure as the contents of a PNG file."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return file.getvalue()


def _as_grid(rows: Sequence[Float[np.ndarray, "heads"] | None]) -> Float[np.ndarray, "layers most_heads"]:
    """Stacks rows of any lengths, with NaN for what is missing."""
    most_heads = max((len(row) for row in rows if row is not None), default=1)
    grid = np.full((len(rows), most_heads), np.nan)
    for index, row in enumerate(rows):
        if row is not None:
            grid[index, : len(row)] = row
    return grid
