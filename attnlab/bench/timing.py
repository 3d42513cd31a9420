"""A stopwatch for work that may be queued on a device. Peers in other frameworks use it too."""

import statistics
import time
from collections.abc import Callable
from typing import Any

_ROUND_SECONDS, _ROUNDS, _ENOUGH_SECONDS = 0.1, 7, 3.0


def median_seconds(work: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """Of one call, after a warm-up. The calls of a round are queued back to back; slow work gets fewer rounds."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = work()
        wait(result)
        return (time.perf_counter() - start) / calls

    if (warm_up := timed(1)) < _ENOUGH_SECONDS:
        warm_up = timed(1)
    calls = min(max(round(_ROUND_SECONDS / warm_up), 1), 50)
    rounds = min(max(round(_ENOUGH_SECONDS / (calls * warm_up)), 1), _ROUNDS)
    return statistics.median(timed(calls) for _ in range(rounds))
