"""Sets of positions in a stream, as sorted [start, end) ranges that do not overlap."""

import numpy as np
from jaxtyping import Int64

type Ranges = Int64[np.ndarray, "ranges 2"]
type Positions = Int64[np.ndarray, "positions"]


def lengths(ranges: Ranges) -> Int64[np.ndarray, "ranges"]:
    return ranges[:, 1] - ranges[:, 0]


def locate(ranges: Ranges, positions: Positions) -> Int64[np.ndarray, "positions"]:
    """The index of the last range that starts at or before each position, or -1."""
    return np.searchsorted(ranges[:, 0], positions, side="right") - 1


def contains(ranges: Ranges, positions: Positions, length: int = 1) -> np.ndarray:
    """Whether one range holds all the `length` positions from each of these on."""
    ends = np.append(ranges[:, 1], 0)  # the last is for the index -1
    return positions + length <= ends[locate(ranges, positions)]


def merged(ranges: Ranges) -> Ranges:
    """The union of ranges that may overlap, and whose starts and ends both rise."""
    return _grouped(ranges, ranges[1:, 0] > ranges[:-1, 1])


def joined(runs: Ranges) -> Ranges:
    """The same positions in the same order, sorted or not, as fewer runs."""
    return _grouped(runs, runs[1:, 0] != runs[:-1, 1])


def subtract(ranges: Ranges, cuts: Ranges, shortest: float) -> Ranges:
    """What is left of `ranges` outside `cuts`. A remnant of a range is dropped if it is under `shortest`."""
    if not len(cuts):
        return ranges
    edges = np.sort(np.concatenate([ranges.ravel(), cuts.ravel()]), kind="stable")
    parts = np.stack([edges[:-1], edges[1:]], axis=1)
    parts = parts[(lengths(parts) > 0) & contains(ranges, parts[:, 0]) & ~contains(cuts, parts[:, 0])]
    is_whole = lengths(parts) == lengths(ranges)[locate(ranges, parts[:, 0])]
    return parts[is_whole | (lengths(parts) >= shortest)]


def _grouped(ranges: Ranges, is_break: np.ndarray) -> Ranges:
    """One range from the start to the end of each group of neighbours."""
    if not len(ranges):
        return ranges
    return np.stack([ranges[np.append(True, is_break), 0], ranges[np.append(is_break, True), 1]], axis=1)
