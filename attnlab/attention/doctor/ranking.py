"""Turns verdicts into an order of preference."""

import statistics
from collections.abc import Mapping

from attnlab.attention.backends import Backend
from attnlab.attention.doctor.verdicts import Verdict

# Estimating the entropy takes a second forward pass, which has 2 matrix products where both passes have 7. It runs only
# on the steps that are logged, which by default are one in ten.
_COST_OF_ESTIMATED_ENTROPY = 1 + 2 / 7 / 10


def fastest_first(found: Mapping[Backend, Verdict]) -> list[Backend]:
    """The backends that passed on one kind of call, by the geometric mean of their times on its packings.

    The packings count alike, since it is not known which one the user's data has.
    """
    passed = {backend: verdict.milliseconds for backend, verdict in found.items() if verdict.outcome == "passed"}

    def mean(milliseconds: Mapping[str, float]) -> float:
        return statistics.geometric_mean(milliseconds.values())

    # A backend is not timed on the packings that it leaves to its fallback, so the fastest fallback's times stand in.
    possible_fallbacks = [times for backend, times in passed.items() if backend.exact_entropy]
    fallback_times = min(possible_fallbacks, key=mean, default={})

    def cost(backend: Backend) -> float:
        return mean(fallback_times | passed[backend]) * (1 if backend.exact_entropy else _COST_OF_ESTIMATED_ENTROPY)

    return sorted(passed, key=cost)
