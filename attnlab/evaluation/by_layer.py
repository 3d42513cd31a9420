"""A value for each layer, held so that a compiled program does not grow with the model's depth."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from attnlab.kernels.scoring import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByLayer[T](Mapping[str, T]):
    """A pytree that maps layers' names to their values, in order. The values of a group of like layers are stacked.

    Looking up a layer takes a slice, so inside a compiled program, work on `stacked` instead.
    """

    stacked: tuple[T, ...]  # for each group, a value whose arrays have a first axis over its layers
    places: tuple[tuple[str, int, int], ...] = static()  # each layer's name, its group, and its index in that group

    @classmethod
    def map[Input](cls, function: Callable[[Input], T], inputs: Mapping[str, Input], together: bool) -> "ByLayer[T]":
        """Applies `function` to each layer's input. `together` traces it only once for all inputs of equal shapes.

        That suits inputs that a scan has made, as they are slices of stacked arrays already. Others would be copied.
        """
        groups: dict[Any, list[Input]] = {}
        places = []
        for name, value in inputs.items():
            arrays, structure = jax.tree.flatten(value)
            kind = (structure, *((x.shape, x.dtype) for x in arrays)) if together else name
            group = groups.setdefault(kind, [])
            places.append((name, list(groups).index(kind), len(group)))
            group.append(value)
        stacked_inputs = (jax.tree.map(lambda *layers: jnp.stack(layers), *group) for group in groups.values())
        return cls(tuple(map(jax.vmap(function), stacked_inputs)), tuple(places))

    def map_groups(self, function: Callable[..., T], *others: "ByLayer[T]") -> "ByLayer[T]":
        """Applies `function` to each stacked value, together with the same group's value in each of `others`."""
        return ByLayer(tuple(map(function, self.stacked, *(other.stacked for other in others))), self.places)

    def __getitem__(self, name: str) -> T:
        group, index = {layer: (group, index) for layer, group, index in self.places}[name]
        return jax.tree.map(lambda x: x[index], self.stacked[group])

    def __iter__(self) -> Iterator[str]:
        return (name for name, _, _ in self.places)

    def __len__(self) -> int:
        return len(self.places)
