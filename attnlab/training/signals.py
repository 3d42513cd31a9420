"""Turns Ctrl-C and a scheduler's signals into a request to stop after the current step."""

import contextlib
import signal
import threading
from collections.abc import Iterator

# Slurm sends SIGTERM on pre-emption, and a user signal before the time limit if the job asks for one.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Stopped(Exception):
    """Training saved its state and stopped early."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name} at step {step}. The same command resumes.")
        self.signal_number = signal_number


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields a list of the stop signals that have been received so far. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def record(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = STOP_SIGNALS if is_main_thread else ()  # only the main thread may set handlers
    previous = {number: signal.signal(number, record) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
