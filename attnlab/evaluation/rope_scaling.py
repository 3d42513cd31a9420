"""Stretches RoPE from the length that a model was trained on to a longer context."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from attnlab.errors import InputError, suggest
from attnlab.models.config import Model, as_tuple
from attnlab.models.positions import LinearScaling, Llama3Scaling, PositionSpec, RopeScaling, YarnScaling

SCALINGS: dict[str, type[RopeScaling]] = {"linear": LinearScaling, "yarn": YarnScaling, "llama3": Llama3Scaling}


def stretched(config: Model, scaling: str, trained_length: int, length: int) -> Model:
    """The model for a context of `length`. Up to the trained length, that is the model as it is.

    `scaling` is a key of `SCALINGS`, or a user's class as `module.Class`. A model that has a scaling of its own keeps
    it, with a larger factor.
    """
    require_scalable(config, scaling)
    if length <= trained_length:
        return config

    def stretch(own: RopeScaling | None) -> RopeScaling:
        if own is None:
            return _scaling_class(scaling).stretching(trained_length, length)
        return own.extended(trained_length, length)

    return dataclasses.replace(config, positions=_rescaled_positions(config, stretch))


def require_scalable(config: Model, scaling: str) -> None:
    kind = _scaling_class(scaling)
    own_scalings = _scalings_of(config)
    if not own_scalings:
        raise InputError(f"A RoPE scaling needs a model with RoPE, and this one has {config.positions}.")
    for own in own_scalings:
        if own is not None and not isinstance(own, kind):
            raise InputError(
                f"This model has its own {own}, which {scaling} cannot extend. Give --rope-scaling={_name_of(own)}."
            )


def scaling_in_words(config: Model) -> str | None:
    """The scalings that the model's layers apply, or None."""
    return " and ".join(dict.fromkeys(str(scaling) for scaling in _scalings_of(config) if scaling)) or None


def _scaling_class(name: str) -> type[RopeScaling]:
    """It imports nothing, so a user's module must have been imported already."""
    module, _, attribute = name.rpartition(".")
    kind = SCALINGS.get(name) or getattr(sys.modules.get(module), attribute, None)
    if not (isinstance(kind, type) and issubclass(kind, RopeScaling)):
        raise InputError(
            f"There is no RoPE scaling {name!r}. {suggest(name, SCALINGS)} "
            "Name your own as module.Class, and pass its file to --import."
        )
    unset = [
        field.name
        for field in dataclasses.fields(kind)
        if field.default is field.default_factory is dataclasses.MISSING
        and field.name not in ("factor", "original_length")
    ]
    if unset:
        raise InputError(f"--rope-scaling sets only factor and original_length, so {name}.{unset[0]} needs a default.")
    return kind


def _name_of(scaling: RopeScaling) -> str:
    kind = type(scaling)
    return next((name for name, each in SCALINGS.items() if each is kind), f"{kind.__module__}.{kind.__name__}")


def _scalings_of(config: Model) -> list[RopeScaling | None]:
    """One entry for each encoding in the model that has RoPE."""
    found: list[RopeScaling | None] = []

    def note(scaling: RopeScaling | None) -> RopeScaling | None:
        found.append(scaling)
        return scaling

    _rescaled_positions(config, note)
    return found


def _rescaled_positions(config: Model, change: Callable[[RopeScaling | None], RopeScaling | None]) -> Any:
    positions = as_tuple(config.positions)
    return tuple(each.rescaled(change) if isinstance(each, PositionSpec) else each for each in positions)
