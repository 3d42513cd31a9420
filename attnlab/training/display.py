"""Progress in the terminal: a bar, or a line now and then where the output is a file."""

import contextlib
import datetime
import logging
import time

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from attnlab.progress import console
from attnlab.sharding.hosts import is_leader

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class Display(contextlib.AbstractContextManager):
    """Shows the progress of a run that stands at `step` and ends at `steps`."""

    def __init__(self, step: int, steps: int) -> None:
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        shows_bar = console.is_terminal and is_leader()
        self._bar = Progress(*columns, console=console, disable=not shows_bar, refresh_per_second=4)
        self._task = self._bar.add_task("compiling", total=steps, completed=step)
        self._steps = steps
        self._next_line_time = 0.0
        self._bar.start()

    def update(self, step: int, loss: float, tokens_per_second: float, seconds_per_step: float) -> None:
        time_left = datetime.timedelta(seconds=round((self._steps - step) * seconds_per_step))
        status = f"loss {loss:.3f}  {tokens_per_second:,.0f} tokens/s  {time_left} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable and (time.monotonic() >= self._next_line_time or step == self._steps):
            logger.info("Step %d/%d  %s", step, self._steps, status)
            self._next_line_time = time.monotonic() + _SECONDS_BETWEEN_LINES

    def __exit__(self, *error: object) -> None:
        self._bar.stop()
