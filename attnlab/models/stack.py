"""A stack of transformer blocks."""

from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import PRNGKeyArray

from attnlab.attention.merged import SAVED
from attnlab.models.blocks import Activations, Block, BlockReports
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.layers import norm, subkey
from attnlab.models.mixers.base import Mixer
from attnlab.models.mixers.build import build_mixer


class Stack(nnx.Module):
    """`Model.layers` blocks, and with pre-norm a final norm."""

    def __init__(self, config: Model, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.blocks = nnx.List[Block]()
        for index in range(config.layers):
            layer_config = config.layer(index)
            # Each mixer has its own random stream, so that two variants start with the same weights everywhere else.
            mixer = build_mixer(layer_config, nnx.Rngs(rngs.params()))
            if isinstance(mixer, Mixer):
                mixer.tie_weights([block.attention for block in self.blocks])
            self.blocks.append(Block(layer_config, mixer, rngs=rngs))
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
        """Applies those blocks in turn, without the final norm."""
        apply_block = self._block_function(is_decoding=context.state_slot is not None)
        reports = []
        for index in layers:
            contexts = context.of_layer(index), cross_context and cross_context.of_layer(index)
            x, report = apply_block(self.blocks[index], x, *contexts, subkey(key, index))
            reports.append(report)
        return x, reports

    def finish(self, x: Activations) -> Activations:
        return x if self.final_norm is None else self.final_norm(x)

    def _block_function(self, is_decoding: bool) -> Callable[..., tuple[Activations, BlockReports]]:
        """`Block.__call__`, with the rematerialisation that the model asks for."""
        if not self.config.remat or is_decoding:
            return Block.__call__
        # Attention's output is small, and at long contexts it costs by far the most to compute again.
        saved = () if self.config.remat == "full" else (SAVED,)
        return jax.checkpoint(_apply_behind_barrier, policy=jax.checkpoint_policies.save_only_these_names(*saved))


def _apply_behind_barrier(block: Block, x: Activations, *arguments: object) -> tuple[Activations, BlockReports]:
    """The barrier makes the backward pass finish one block's weight gradients before it begins the next block.

    Without it, XLA puts off those gradients until all blocks are done, and so holds every block's activations.
    """
    block, x = jax.lax.optimization_barrier((block, x))
    return block(x, *arguments)  # type: ignore[arg-type]
