"""Builds a model from its description."""

import jax
from flax import nnx
from jaxtyping import PRNGKeyArray

from attnlab.models.config import Model
from attnlab.models.mixers.base import ModelSpec
from attnlab.models.transformer import EncoderDecoder, Transformer


def build_model(config: Model, seed: int | PRNGKeyArray = 0) -> Transformer:
    """The Flax module, with fresh weights."""
    config = config.with_dtype()
    rngs = nnx.Rngs(seed)
    if isinstance(config.attention, ModelSpec):
        return config.attention.build(config, rngs=rngs)
    if config.shape == "encoder_decoder":
        return EncoderDecoder(config, rngs=rngs)
    return Transformer(config, rngs=rngs)


def abstract_model(config: Model) -> Transformer:
    """The model with shapes in place of weights. Nothing is compiled or allocated."""
    return nnx.eval_shape(lambda: build_model(config))


def count_parameters(model: Transformer) -> int:
    return sum(weights.size for weights in jax.tree.leaves(nnx.state(model, nnx.Param)))
