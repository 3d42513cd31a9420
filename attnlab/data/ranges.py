"""Sets of positions in a stream of tokens, as arrays of [start, end) ranges.

Unless a function says otherwise, the ranges are sorted and do not overlap.
"""

import numpy as np
from jaxtyping import Bool, Int64

type Ranges = Int64[np.ndarray, "ranges 2"]
type Positions = Int64[np.ndarray, "positions"]


def lengths(ranges: Ranges) -> Int64[np.ndarray, "ranges"]:
    return ranges[:, 1] - ranges[:, 0]


def total_length(ranges: Ranges) -> int:
    return int(lengths(ranges).sum())


def locate(ranges: Ranges, positions: Positions) -> Int64[np.ndarray, "positions"]:
    """The index of the last range that starts at or before each position, or -1."""
    return np.searchsorted(ranges[:, 0], positions, side="right") - 1


def contains(ranges: Ranges, positions: Positions, length: int = 1) -> Bool[np.ndarray, "positions"]:
    """For each position, whether one range holds all of [position, position + length)."""
    ends = np.append(ranges[:, 1], 0)  # A position before the first range has the index -1, and so gets this 0.
    return positions + length <= ends[locate(ranges, positions)]


def merged(ranges: Ranges) -> Ranges:
    """The union of ranges that may overlap. Their starts must be sorted, and so must their ends."""
    starts, ends = ranges.T
    return _grouped(ranges, is_break=starts[1:] > ends[:-1])


def joined(runs: Ranges) -> Ranges:
    """Joins each range to the one before it if it starts where that one ends. The ranges need not be sorted."""
    starts, ends = runs.T
    return _grouped(runs, is_break=starts[1:] != ends[:-1])


def subtract(ranges: Ranges, removed: Ranges, min_remnant: float) -> Ranges:
    """What is left of `ranges` outside `removed`. A remnant of a range is dropped if it is under `min_remnant`."""
    if not len(removed):
        return ranges
    # Between two neighbouring edges, all positions are alike: they are either all kept or all removed.
    edges = np.sort(np.concatenate([ranges.ravel(), removed.ravel()]), kind="stable")
    parts = np.stack([edges[:-1], edges[1:]], axis=1)
    is_kept = (lengths(parts) > 0) & contains(ranges, parts[:, 0]) & ~contains(removed, parts[:, 0])
    parts = parts[is_kept]
    is_untouched = lengths(parts) == lengths(ranges)[locate(ranges, parts[:, 0])]
    return parts[is_untouched | (lengths(parts) >= min_remnant)]


def _grouped(ranges: Ranges, is_break: Bool[np.ndarray, "ranges-1"]) -> Ranges:
    """One range for each group of neighbours. `is_break[i]` says that a new group begins after range i."""
    if not len(ranges):
        return ranges
    starts, ends = ranges.T
    is_first_of_group = np.append(True, is_break)
    is_last_of_group = np.append(is_break, True)
    return np.stack([starts[is_first_of_group], ends[is_last_of_group]], axis=1)
