"""The plots of a sweep. Each has a line for each arm, with a band for the spread over seeds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from attnlab.plots import Curve, curves
from attnlab.reports.evaluation import length_curve, position_curve, profile_curve
from attnlab.reports.sweep_results import Result
from attnlab.reports.sweep_tables import Arms, mean_and_spread

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = ("training_loss", "training_entropy", "loss_by_position", "attention_by_distance", "extrapolation")


def figures(arms: Arms) -> dict[str, Figure]:
    """Those of `FIGURES` that the results have data for. An arm without attention has no line in those of attention."""
    arms = {name: seeds for name, seeds in arms.items() if seeds}
    if not arms:
        return {}

    def lines(curve_of: Callable[[Result], Curve]) -> list[Curve]:
        return [_mean_curve(name, [curve_of(result) for result in seeds]) for name, seeds in arms.items()]

    loss = lines(lambda result: Curve("", result["curves"]["step"], result["curves"]["loss"]))
    entropy = lines(lambda result: Curve("", result["curves"]["step"], result["curves"]["entropy_bits"]))
    by_position = lines(lambda result: position_curve("", result["loss_by_position"]))
    by_distance = lines(lambda result: profile_curve("", result["heads"]["distance_profile"]))
    by_context = lines(lambda result: length_curve("", result["extrapolation"], "bits_per_byte"))

    drawn = {"training_loss": curves(loss, "step", "training loss, nats")}
    if any(line.has_values for line in entropy):
        drawn["training_entropy"] = curves(entropy, "step", "attention entropy, bits")
    drawn["loss_by_position"] = curves(by_position, "position", "loss, nats")
    if any(line.has_values for line in by_distance):
        drawn["attention_by_distance"] = curves(by_distance, "distance below", "share of attention", log_x=True)
    if any(line.x for line in by_context):
        drawn["extrapolation"] = curves(by_context, "context", "bits per byte", log_x=True)
    return drawn


def _mean_curve(label: str, seeds: list[Curve]) -> Curve:
    """The mean and spread at the points that every seed has. A seed that was continued may have logged other steps."""
    shared_x = sorted(set.intersection(*(set(curve.x) for curve in seeds)))
    y_by_seed = [np.array(curve.y, float)[np.isin(curve.x, shared_x)] for curve in seeds]
    mean, spread = mean_and_spread(y_by_seed)
    return Curve(label, shared_x, mean, spread)
