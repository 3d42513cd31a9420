"""Stretches RoPE from the length that a model was trained on to a longer context."""

import dataclasses
from typing import Any

from attnlab.errors import InputError
from attnlab.models.config import Model, as_tuple
from attnlab.models.positions import LinearScaling, Llama3Scaling, Rope, YarnScaling

SCALINGS: dict[str, type] = {"linear": LinearScaling, "yarn": YarnScaling, "llama3": Llama3Scaling}


def stretched(config: Model, scaling: str, trained_length: int, length: int) -> Model:
    """The model for a context of `length`. Up to the trained length, that is the model as it is.

    A model's own scaling keeps its ramp, and its factor is multiplied by as much as it falls short of `length`.
    """
    require_scalable(config, scaling)
    if length <= trained_length:
        return config
    factor = length / trained_length

    def stretch(rope: Rope) -> Rope:
        if rope.scaling is not None:
            shortfall = max(length / _length_served(rope.scaling, trained_length), 1)
            longer: Any = dataclasses.replace(rope.scaling, factor=rope.scaling.factor * shortfall)
        elif scaling == "linear":
            longer = LinearScaling(factor)
        else:
            longer = SCALINGS[scaling](factor, trained_length)
        return dataclasses.replace(rope, scaling=longer)

    positions: Any = tuple(stretch(each) if isinstance(each, Rope) else each for each in as_tuple(config.positions))
    return dataclasses.replace(config, positions=positions)


def require_scalable(config: Model, scaling: str) -> None:
    if not (ropes := _ropes(config)):
        raise InputError(f"A RoPE scaling needs a model with RoPE, and this one has {config.positions}.")
    for rope in ropes:
        if rope.scaling is not None and not isinstance(rope.scaling, SCALINGS[scaling]):
            own = next(name for name, kind in SCALINGS.items() if isinstance(rope.scaling, kind))
            raise InputError(
                f"This model has its own {rope.scaling}, which {scaling} cannot extend. Give --rope-scaling={own}."
            )


def scaling_in_words(config: Model) -> str | None:
    """The scalings that the model's layers apply, or None."""
    return " and ".join(dict.fromkeys(str(rope.scaling) for rope in _ropes(config) if rope.scaling)) or None


def _length_served(scaling: LinearScaling | YarnScaling | Llama3Scaling, trained_length: int) -> float:
    """A scaling that starts at the trained length was added afterwards. Any other is what brought the model there."""
    if isinstance(scaling, LinearScaling) or scaling.original_length < trained_length:
        return trained_length
    return scaling.factor * scaling.original_length


def _ropes(config: Model) -> list[Rope]:
    return [each for each in as_tuple(config.positions) if isinstance(each, Rope)]
