"""From verdicts to an order of preference."""

import statistics
from collections.abc import Mapping

from attnlab.attention.backends import Backend
from attnlab.attention.doctor.verdicts import Verdict

# A second forward pass is 2/7 of both passes, and by default one step in ten is logged.
_COST_OF_ESTIMATED_ENTROPY = 1 + 2 / 7 / 10


def fastest_first(found: Mapping[Backend, Verdict]) -> list[Backend]:
    """Those that passed on one kind of call. A kind's packings count alike, since the user's is not known."""
    passed = {backend: verdict.milliseconds for backend, verdict in found.items() if verdict.outcome == "passed"}

    def mean(milliseconds: Mapping[str, float]) -> float:
        return statistics.geometric_mean(milliseconds.values())

    # A backend is not timed on the packings that it leaves to its fallback.
    fallback = min((times for backend, times in passed.items() if backend.exact_entropy), key=mean, default={})

    def cost(backend: Backend) -> float:
        return mean(fallback | passed[backend]) * (1 if backend.exact_entropy else _COST_OF_ESTIMATED_ENTROPY)

    return sorted(passed, key=cost)
