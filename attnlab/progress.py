"""The console on standard error that progress bars and messages share. Standard output is kept for results."""

from collections.abc import Iterable

import rich.console
import rich.progress

console = rich.console.Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def track[T](items: Iterable[T], label: str, total: int) -> Iterable[T]:
    """Iterates over `items` with a progress bar. There is no bar if `label` is empty, or outside a terminal."""
    if not label or not console.is_terminal:
        return items
    return rich.progress.track(items, label, total, console=console, transient=True)
