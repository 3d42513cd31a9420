"""A stack of transformer blocks, which are applied one by one, or by a scan where their weights are stacked."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import checkpoint_policies
from jaxtyping import Array, PRNGKeyArray

from attnlab.attention.merged import SAVED
from attnlab.errors import InputError
from attnlab.models.blocks import Activations, Block, BlockReports
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.layers import norm, subkey
from attnlab.models.mixers.base import Mixer
from attnlab.models.mixers.build import build_mixer
from attnlab.sharding.placement import shard_weights


@dataclasses.dataclass(frozen=True)
class Repeat:
    """A group of `period` blocks that occurs `count` times in a row, from the block `first` on.

    The blocks of the first group hold the weights of all along a new first axis, and the other blocks are None.
    """

    first: int
    period: int
    count: int
    tied_paths: frozenset[tuple]  # within the group, the weights that all repetitions share, which have no new axis

    @property
    def layers(self) -> range:
        return range(self.first, self.first + self.period * self.count)


class Stack(nnx.Module):
    """`Model.layers` blocks, and with pre-norm a final norm.

    Attributes:
        sections: the ranges of blocks that the model passes to `run`. No scan crosses from one into the next.
        repeats: the blocks that are scanned over. There are none until `stacking.py` converts the model.
    """

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.sections: tuple[range, ...] = (range(config.layers),)
        self.repeats: tuple[Repeat, ...] = ()
        self.blocks = nnx.List[Block]()
        for index in range(config.layers):
            layer_config = config.layer(index)
            # Each mixer has its own random stream, so that two variants start with the same weights everywhere else.
            mixer = build_mixer(layer_config, nnx.Rngs(rngs.params()))
            if isinstance(mixer, Mixer):
                mixer.tie_weights([block.attention for block in self.blocks])
            block = Block(layer_config, mixer, rngs=rngs)
            _spread_over_devices(block)
            self.blocks.append(block)
        self.final_norm = norm(config, rngs) if config.norm_first else None

    def __call__(
        self, x: Activations, context: Context, cross_context: Context | None = None, *, key: PRNGKeyArray | None
    ) -> tuple[Activations, list[BlockReports]]:
        x, reports = self.run(range(self.config.layers), x, context, cross_context, key=key)
        return self.finish(x), reports

    def run(
        self,
        layers: range,
        x: Activations,
        context: Context,
        cross_context: Context | None = None,
        *,
        key: PRNGKeyArray | None,
    ) -> tuple[Activations, list[BlockReports]]:
        """Applies the blocks of one of the `sections`, without the final norm."""
        is_decoding = context.state_slot is not None
        if self.repeats and layers not in self.sections:
            raise InputError(f"The model runs the blocks {layers}, so it must list those in its stack's sections.")
        apply_block: Callable = Block.__call__
        if self.config.remat and not is_decoding:
            apply_block = jax.checkpoint(_apply_behind_barrier, policy=self._remat_policy)

        repeats = {repeat.first: repeat for repeat in self.repeats}
        reports: list[BlockReports] = []
        while (index := layers.start + len(reports)) < layers.stop:
            if index in repeats:
                x, repeat_reports = self._scan(repeats[index], x, context, cross_context, key)
                reports += repeat_reports
            else:
                contexts = context.of_layer(index), cross_context and cross_context.of_layer(index)
                x, report = apply_block(self.blocks[index], x, *contexts, subkey(key, index))
                reports.append(report)
        return x, reports

    def finish(self, x: Activations) -> Activations:
        return x if self.final_norm is None else self.final_norm(x)

    def block_like(self, index: int) -> Block:
        """That layer's block, or if it is stacked, the block of the same kind that holds its weights."""
        for repeat in self.repeats:
            if index in repeat.layers:
                return self.blocks[repeat.first + (index - repeat.first) % repeat.period]
        return self.blocks[index]

    def _scan(
        self, repeat: Repeat, x: Activations, context: Context, cross_context: Context | None, key: PRNGKeyArray | None
    ) -> tuple[Activations, list[BlockReports]]:
        """Applies all the blocks of a repeat, while tracing only one group of them."""
        first_group = self.blocks[repeat.first : repeat.first + repeat.period]
        graphdef, *states = nnx.split(first_group, lambda path, _: path in repeat.tied_paths, ...)
        tied, stacked = states

        apply_block: Callable
        if repeat.period == 1:  # the loop itself keeps the blocks' backward passes apart
            apply_block = jax.checkpoint(Block.__call__, policy=self._remat_policy, prevent_cse=False)
        else:
            apply_block = jax.checkpoint(_apply_behind_barrier, policy=self._remat_policy)

        def apply_group(x: Activations, inputs: tuple[Any, Array]) -> tuple[Activations, list[BlockReports]]:
            weights, first_index = inputs
            reports = []
            for offset, block in enumerate(nnx.merge(graphdef, tied, shard_weights(weights))):
                x, report = apply_block(block, x, context, cross_context, subkey(key, first_index + offset))
                reports.append(report)
            return x, reports

        first_indices = jnp.array(repeat.layers[:: repeat.period])
        x, stacked_reports = jax.lax.scan(apply_group, x, (stacked, first_indices))
        arrays, structure = jax.tree.flatten(stacked_reports)
        by_array = [jnp.unstack(array) for array in arrays]
        groups = (jax.tree.unflatten(structure, [layers[n] for layers in by_array]) for n in range(repeat.count))
        return x, [report for group in groups for report in group]

    @property
    def _remat_policy(self) -> Callable[..., bool]:
        """What a block that is rematerialised keeps for the backward pass."""
        if self.config.remat == "full":
            return checkpoint_policies.nothing_saveable
        if self.config.remat:
            # Attention's output is small, and at long contexts it costs by far the most to compute again.
            return checkpoint_policies.save_only_these_names(SAVED)
        # Only a scan comes here. It copies whatever it keeps, so elementwise results are cheaper to compute again.
        projections = checkpoint_policies.dots_with_no_batch_dims_saveable
        named_values = checkpoint_policies.save_any_names_but_these()
        return checkpoint_policies.save_from_both_policies(projections, named_values)


def _spread_over_devices(block: Block) -> None:
    """A model that is built eagerly under a mesh would otherwise lie whole on every device."""
    if jax.sharding.get_abstract_mesh().size > 1:
        nnx.update(block, shard_weights(nnx.state(block, nnx.Param)))


def _apply_behind_barrier(block: Block, x: Activations, *arguments: object) -> tuple[Activations, BlockReports]:
    """The barrier makes the backward pass finish one block's weight gradients before it begins the next block.

    Without it, XLA puts off those gradients until all blocks are done, and so holds every block's activations.
    """
    block, x = jax.lax.optimization_barrier((block, x))
    return block(x, *arguments)  # type: ignore[arg-type]
