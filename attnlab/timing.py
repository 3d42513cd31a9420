"""A stopwatch for work that may be queued on a device. It imports no JAX, so the PyTorch benchmarks use it too."""

import statistics
import time
from collections.abc import Callable
from typing import Any

_MAX_ROUNDS = 7
_MAX_CALLS_PER_ROUND = 50


def median_seconds(work: Callable[[], Any], wait: Callable[[Any], Any], enough_seconds: float = 3.0) -> float:
    """The time of one call of `work`, as the median over several rounds that follow a warm-up.

    A round queues its calls back to back, and then gives the last result to `wait`, which blocks until it is ready.
    Slow work gets fewer calls and rounds, so that the rounds take no more than about `enough_seconds` in all.
    """

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = work()
        wait(result)
        return (time.perf_counter() - start) / calls

    estimate = seconds_per_call(1)
    if estimate < enough_seconds:  # The first call may have included compiling, and there is time for another.
        estimate = seconds_per_call(1)
    round_seconds = enough_seconds / 30
    calls = _count_up_to(_MAX_CALLS_PER_ROUND, round_seconds / estimate)
    rounds = _count_up_to(_MAX_ROUNDS, enough_seconds / (calls * estimate))
    return statistics.median(seconds_per_call(calls) for _ in range(rounds))


def _count_up_to(limit: int, value: float) -> int:
    """The whole number from 1 to `limit` that is nearest to `value`."""
    return min(max(round(value), 1), limit)
