"""The terminal that progress bars and messages share. Standard output is kept for results."""

from collections.abc import Iterable

import rich.console
import rich.progress

console = rich.console.Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def track[T](items: Iterable[T], label: str, total: int) -> Iterable[T]:
    """With a progress bar, on a terminal and when given a label."""
    shown = bool(label) and console.is_terminal
    return rich.progress.track(items, label, total, console=console, transient=True) if shown else items
