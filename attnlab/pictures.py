"""Matplotlib figures that training, evaluation and reports share."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def head_grid(layers: Sequence[str], panels: Mapping[str, Sequence[Float[np.ndarray, "heads"]]]) -> Figure:
    """A heat map of layers by heads for each panel."""
    figure = Figure(figsize=(4 * len(panels), 1.4 + 0.25 * len(layers)), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        figure.colorbar(axes.imshow(np.stack(rows), aspect="auto", vmin=0))
        axes.set(title=title, xlabel="head", yticks=range(len(layers)), yticklabels=layers)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def to_pixels(figure: Figure) -> UInt8[np.ndarray, "height width 3"]:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
