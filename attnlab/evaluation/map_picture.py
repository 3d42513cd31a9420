"""Attention maps as colours, and as one picture of layers by heads."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Array, Float, UInt8

from attnlab.plots import new_figure, to_pixels

FAINTEST = 1e-4  # the weight at which the colour scale begins

# The picture's layout, in pixels.
TILE = 128  # the side of one head's map
GAP = 6
LEFT_MARGIN = 170  # holds the layers' captions
TOP_MARGIN = 24  # holds the heads' numbers
_DPI = 64  # a power of two, so that the size in inches is exact

type Panels = Sequence[Float[Array, "heads rows columns"]]


def shades(weights: Float[Array | np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Each weight as an index into `palette`: 0 for no weight, then 1 to 255 on a log scale from FAINTEST to 1."""
    weights = np.nan_to_num(weights)
    level = 1 - np.log(np.clip(weights, FAINTEST, 1)) / np.log(FAINTEST)
    return np.where(weights > 0, 1 + np.rint(254 * level), 0).astype(np.uint8)


def palette() -> UInt8[np.ndarray, "256 3"]:
    """The RGB colour of each shade. No weight is light grey."""
    import matplotlib

    light_grey = np.full((1, 3), 243, np.uint8)
    rgba = matplotlib.colormaps["YlGnBu"](np.linspace(0, 1, 255), bytes=True)
    return np.concatenate([light_grey, rgba[:, :3]])


def draw_maps(layers: Mapping[str, Panels]) -> UInt8[np.ndarray, "height width 3"]:
    """An RGB picture with a row for each layer and a column for each head. `layers` is keyed by the rows' captions."""
    from matplotlib.transforms import IdentityTransform

    tiles = {caption: _head_tiles(panels) for caption, panels in layers.items()}
    most_heads = max(len(row) for row in tiles.values())
    column_width = max(row.shape[2] for row in tiles.values()) + 2 * GAP
    width = LEFT_MARGIN + most_heads * column_width
    height = TOP_MARGIN + len(tiles) * (TILE + GAP)

    figure = new_figure(width / _DPI, height / _DPI, dpi=_DPI)
    write_at_pixel = functools.partial(figure.text, transform=IdentityTransform(), fontsize=13, va="center")
    for head in range(most_heads):
        write_at_pixel(LEFT_MARGIN + head * column_width, height - TOP_MARGIN / 2, f"head {head}")
    for index, (caption, row) in enumerate(tiles.items()):
        bottom = height - TOP_MARGIN - index * (TILE + GAP) - TILE
        write_at_pixel(GAP, bottom + TILE / 2, caption)
        for head, tile in enumerate(row):
            figure.figimage(tile, LEFT_MARGIN + head * column_width, bottom, origin="upper")
    return to_pixels(figure)


def _head_tiles(panels: Panels) -> UInt8[np.ndarray, "heads height width 3"]:
    """Each head's panels side by side. The first is stretched to a square, and the others to half of that width."""
    first, *others = panels
    pieces = [_stretched(first, TILE)]
    white_gap = np.full((len(first), TILE, GAP // 2, 3), 255, np.uint8)
    for panel in others:
        pieces += [white_gap, _stretched(panel, TILE // 2)]
    return np.concatenate(pieces, axis=2)


def _stretched(panel: Float[Array, "heads rows columns"], width: int) -> UInt8[np.ndarray, "heads height width 3"]:
    """A panel's colours, resized by taking the nearest cell for each pixel."""
    _, rows, columns = panel.shape
    row_of_pixel = np.arange(TILE) * rows // TILE
    column_of_pixel = np.arange(width) * columns // width
    return palette()[shades(panel)[:, row_of_pixel[:, None], column_of_pixel]]
