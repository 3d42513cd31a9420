"""Stacks the weights of repeating layers, so that a deep model scans over them and compiles each layer only once.

A stacked model exists only in memory. Checkpoints and exports always hold each layer's weights under its own path.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from attnlab.models.blocks import Block
from attnlab.models.stack import Repeat, Stack
from attnlab.models.transformer import Transformer
from attnlab.models.weights import WeightPath, Weights, by_path, nested, weights_of


@dataclasses.dataclass(frozen=True)
class LayerStacking:
    """How one model's weights are stacked.

    Attributes:
        graphdef: the structure of the stacked model, which is merged with stacked weights.
        groups: for the path of each stacked array, the paths of the weights that it holds. The first is its own.
    """

    graphdef: nnx.GraphDef
    groups: dict[WeightPath, tuple[WeightPath, ...]]

    @classmethod
    def of(cls, model: Transformer, enabled: bool = True) -> "LayerStacking":
        """If it is not `enabled`, or no layers repeat, stacking changes nothing."""
        if not enabled:
            return cls(nnx.graphdef(model), {})
        model = nnx.clone(model)
        groups: dict[Any, Any] = {}
        stacks = [(path, module) for path, module in nnx.iter_modules(model) if isinstance(module, Stack)]
        for stack_path, stack in stacks:
            stack.repeats = _find_repeats(stack)
            for repeat in stack.repeats:
                for paths in _weight_groups(stack, repeat):
                    full_paths = tuple((*stack_path, "blocks", *path) for path in paths)
                    groups[full_paths[0]] = full_paths
                for index in repeat.layers[repeat.period :]:
                    stack.blocks[index] = None  # type: ignore[assignment]
        return cls(nnx.graphdef(model), groups)

    def can_stack(self, weights: Weights) -> bool:
        """Whether a part of the model's weights, such as a frozen base, holds all of each group or none of it."""
        present = by_path(weights)
        return all(len({path in present for path in paths}) == 1 for paths in self.groups.values())

    def stack[T](self, tree: T, consume: bool = False) -> T:
        """Stacks the weights, or whatever is laid out like them within the tree, as Adam's moments are.

        The leaves may be arrays or shapes. With `consume`, each array is deleted once it has been copied, so that
        memory never holds the whole tree twice.
        """

        def stack_weights(flat: dict[WeightPath, Any]) -> None:
            for path, paths in self.groups.items():
                if path in flat:
                    layers = [flat.pop(each) for each in paths]
                    flat[path] = jax.tree.map(lambda *arrays: _stacked(arrays), *layers)
                    _delete(layers, consume)

        return self._map_weights(stack_weights, tree)

    def unstack[T](self, tree: T, consume: bool = False) -> T:
        """Undoes `stack`, for arrays."""

        def unstack_weights(flat: dict[WeightPath, Any]) -> None:
            for path, paths in self.groups.items():
                if path in flat:
                    arrays, structure = jax.tree.flatten(flat[path])
                    layers = [_unstacked(array) for array in arrays]
                    for index, each in enumerate(paths):
                        flat[each] = jax.tree.unflatten(structure, [of_array[index] for of_array in layers])
                    _delete(arrays, consume)

        return self._map_weights(unstack_weights, tree)

    def _map_weights[T](self, change: Callable[[dict[WeightPath, Any]], None], tree: T) -> T:
        """Applies `change` to each nested dict in the tree that begins as the model's weights do."""
        if not self.groups:
            return tree
        roots = {path[0] for path in self.groups}

        def is_weights(node: Any) -> bool:
            return isinstance(node, dict) and not roots.isdisjoint(node)

        def changed(node: Any) -> Any:
            if not is_weights(node):
                return node
            flat = by_path(node)
            change(flat)
            return nested(flat)

        return jax.tree.map(changed, tree, is_leaf=is_weights)


def stack_layers[M: Transformer](model: M) -> M:
    """A copy of the model that scans over its repeating layers, and so compiles in a time that depth hardly changes.

    It is for your own compiled functions: it cannot generate or be exported.
    """
    model.require_unstacked("stack_layers")
    stacking = LayerStacking.of(model)
    return nnx.merge(stacking.graphdef, stacking.stack(weights_of(model)))


def _find_repeats(stack: Stack) -> tuple[Repeat, ...]:
    """The runs of blocks that repeat. From each position on, it takes the run that leaves the fewest to compile."""
    uses = collections.Counter(id(variable) for block in stack.blocks for _, variable in _variables(block))
    tied = {identity for identity, count in uses.items() if count > 1}
    signatures = [_signature(block, tied) for block in stack.blocks]
    repeats = []
    for section in stack.sections:
        first = section.start
        while first < section.stop:
            remaining = signatures[first : section.stop]
            counts = {period: _repetitions(remaining, period) for period in range(1, len(remaining) + 1)}
            period = max(counts, key=lambda period: period * (counts[period] - 1))
            if counts[period] > 1:
                group = stack.blocks[first : first + period]
                tied_paths = frozenset(path for path, variable in _variables(group) if id(variable) in tied)
                repeats.append(Repeat(first, period, counts[period], tied_paths))
            first += period * counts[period]
    return tuple(repeats)


def _signature(block: Block, tied: set[int]) -> Any:
    """Two blocks can be scanned over if this is equal: they run the same code on weights of the same shapes."""
    variables = [variable for _, variable in _variables(block)]
    if not all(isinstance(variable, nnx.Param) for variable in variables):
        return object()  # it may change such a variable as it runs, and a scan would lose the change
    graphdef, state = nnx.split(block)
    shapes = [(x.shape, x.dtype) for x in jax.tree.leaves(state)]
    return graphdef, shapes, [id(variable) if id(variable) in tied else None for variable in variables]


def _repetitions(signatures: Sequence[Any], period: int) -> int:
    """How many times in a row the first `period` entries occur."""
    count = 1
    while signatures[count * period : (count + 1) * period] == signatures[:period]:
        count += 1
    return count


def _variables(node: Any) -> list[tuple[tuple, nnx.Variable]]:
    return [(path, value) for path, value in nnx.iter_graph(node) if isinstance(value, nnx.Variable)]


def _weight_groups(stack: Stack, repeat: Repeat) -> Iterator[list[WeightPath]]:
    """For each array to be stacked, its path among the blocks in each repetition."""
    first_group = stack.blocks[repeat.first : repeat.first + repeat.period]
    for path in by_path(weights_of(first_group)):
        if path not in repeat.tied_paths:
            offset, *within_block = path
            yield [(index, *within_block) for index in repeat.layers[int(offset) :: repeat.period]]


def _stacked(layers: Sequence[Any]) -> Any:
    """The new first axis is never split among devices, and the other axes stay as they are split."""
    first = layers[0]
    sharding = _with_spec(first, lambda spec: (None, *spec))
    if isinstance(first, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((len(layers), *first.shape), first.dtype, sharding=sharding)
    return _jitted(jnp.stack, sharding)(layers)


def _unstacked(array: jax.Array) -> Sequence[jax.Array]:
    take = _jitted(_take_layer, _with_spec(array, lambda spec: spec[1:]))
    return [take(array, index) for index in range(len(array))]


def _take_layer(array: jax.Array, index: jax.Array) -> jax.Array:
    return array[index]


@functools.cache
def _jitted(function: Callable, sharding: NamedSharding | None) -> Callable:
    return jax.jit(function, out_shardings=sharding)


def _with_spec(array: Any, change: Callable[[tuple], tuple]) -> NamedSharding | None:
    """The array's sharding with a changed spec, or None if it is not on a mesh."""
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    return sharding.update(spec=PartitionSpec(*change(tuple(sharding.spec))))


def _delete(arrays: Any, enabled: bool) -> None:
    for array in jax.tree.leaves(arrays) if enabled else ():
        array.delete()
