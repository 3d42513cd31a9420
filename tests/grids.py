"""Grids of cases that are too large to run whole in CI."""

from itertools import product

import pytest


def grid(rows, columns, *, chosen):
    """Every pair of a row and a column, as parameters named after their classes, such as "Window-Rope".

    The pairs in `chosen` always run, and must cover every row and every column. The others run with --thorough.
    """
    pairs = {f"{type(row).__name__}-{type(column).__name__}": (row, column) for row, column in product(rows, columns)}
    assert len(pairs) == len(rows) * len(columns), "Two pairs have the same name."
    assert {pairs[name][0] for name in chosen} == set(rows), "The chosen pairs leave out a row."
    assert {pairs[name][1] for name in chosen} == set(columns), "The chosen pairs leave out a column."
    return [
        pytest.param(*pair, id=name, marks=() if name in chosen else pytest.mark.thorough)
        for name, pair in pairs.items()
    ]
