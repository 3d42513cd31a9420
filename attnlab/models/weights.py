"""A model's weights as nested dicts."""

from collections.abc import Container
from typing import Any

from flax import nnx

from attnlab.models.build import abstract_model
from attnlab.models.config import Model

type Weights = dict[str, Any]
type WeightPath = tuple[str | int, ...]


def weights_of(model: nnx.Module) -> Weights:
    return nnx.to_pure_dict(nnx.state(model))


def weight_shapes(config: Model) -> Weights:
    return weights_of(abstract_model(config))


def constant_paths(model: nnx.Module) -> set[WeightPath]:
    """Those of the variables that are not `nnx.Param`, such as a fixed table in a user's layer."""
    return by_path(weights_of(model)).keys() - by_path(nnx.to_pure_dict(nnx.state(model, nnx.Param))).keys()


def by_path(weights: Weights) -> dict[WeightPath, Any]:
    return nnx.traversals.flatten_mapping(weights)


def nested(weights: dict[WeightPath, Any]) -> Weights:
    return nnx.traversals.unflatten_mapping(weights)


def joined(weights: Weights, overriding: Weights) -> Weights:
    return nested(by_path(weights) | by_path(overriding))


def without(weights: Weights, paths: Container[WeightPath]) -> Weights:
    return nested({path: each for path, each in by_path(weights).items() if path not in paths})


def misfit(have: Weights, wanted: Weights, extra_allowed: bool = False) -> str | None:
    """Why weights of these shapes cannot fill a model of those."""
    ours, theirs = ({path: each.shape for path, each in by_path(tree).items()} for tree in (have, wanted))
    for path in ours if extra_allowed else ours | theirs:
        if ours.get(path) != theirs.get(path):
            return (
                f"{'.'.join(map(str, path))} is {ours.get(path, 'absent')}, and would be {theirs.get(path, 'absent')}"
            )
    return None
