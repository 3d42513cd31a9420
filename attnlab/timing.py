"""A stopwatch for work that may be queued on a device. Peers in other frameworks use it too."""

import statistics
import time
from collections.abc import Callable
from typing import Any

_ROUNDS = 7


def median_seconds(work: Callable[[], Any], wait: Callable[[Any], Any], enough_seconds: float = 3.0) -> float:
    """Of one call, after a warm-up. The calls of a round are queued back to back; slow work gets fewer rounds."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = work()
        wait(result)
        return (time.perf_counter() - start) / calls

    if (warm_up := timed(1)) < enough_seconds:
        warm_up = timed(1)
    calls = min(max(round(enough_seconds / 30 / warm_up), 1), 50)
    rounds = min(max(round(enough_seconds / (calls * warm_up)), 1), _ROUNDS)
    return statistics.median(timed(calls) for _ in range(rounds))
