"""A model's weights as nested dicts."""

from collections.abc import Container
from typing import Any

from flax import nnx

from attnlab.models.build import abstract_model
from attnlab.models.config import Model

type Weights = dict[str, Any]
type WeightPath = tuple[str | int, ...]


def weights_of(model: Any) -> Weights:
    return nnx.to_pure_dict(nnx.state(model))


def weight_shapes(config: Model) -> Weights:
    return weights_of(abstract_model(config))


def constant_paths(model: nnx.Module) -> set[WeightPath]:
    """The paths of the variables that are not `nnx.Param`, such as a fixed table in a user's layer."""
    return by_path(weights_of(model)).keys() - by_path(nnx.to_pure_dict(nnx.state(model, nnx.Param))).keys()


def by_path(weights: Weights) -> dict[WeightPath, Any]:
    return nnx.traversals.flatten_mapping(weights)


def nested(weights: dict[WeightPath, Any]) -> Weights:
    return nnx.traversals.unflatten_mapping(weights)


def joined(weights: Weights, overriding: Weights) -> Weights:
    return nested(by_path(weights) | by_path(overriding))


def without(weights: Weights, paths: Container[WeightPath]) -> Weights:
    return nested({path: each for path, each in by_path(weights).items() if path not in paths})


def why_unfit(stored: Model, config: Model, extra_allowed: bool = False) -> str | None:
    """Why the weights of a model that was trained as `stored` cannot serve as `config`."""
    ours, theirs = ({path: x.shape for path, x in by_path(weight_shapes(each)).items()} for each in (stored, config))
    for path in ours if extra_allowed else ours | theirs:
        if ours.get(path) != theirs.get(path):
            return (
                f"{'.'.join(map(str, path))} is {ours.get(path, 'absent')}, and would be {theirs.get(path, 'absent')}"
            )
    if stored.head_width != config.head_width:  # the projections' shapes do not show how they split into heads
        return f"its heads are {stored.head_width} wide, and would be {config.head_width}"
    return None
