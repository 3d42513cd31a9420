"""From a description to a model."""

import jax
from flax import nnx
from jaxtyping import PRNGKeyArray

from attnlab.models.config import Model
from attnlab.models.perceiver import PerceiverAR, PerceiverIO
from attnlab.models.transformer import EncoderDecoder, Transformer
from attnlab.models.variants import Perceiver


def build_model(config: Model, seed: int | PRNGKeyArray = 0) -> Transformer:
    kind: type[Transformer] = Transformer
    if config.shape == "encoder_decoder":
        kind = EncoderDecoder
    elif isinstance(config.attention, Perceiver):
        kind = PerceiverAR if config.shape == "decoder" else PerceiverIO
    return kind(config.with_dtype(), rngs=nnx.Rngs(seed))


def abstract_model(config: Model) -> Transformer:
    """The model with shapes in place of weights. Nothing is compiled or allocated."""
    return nnx.eval_shape(lambda: build_model(config))


def count_parameters(model: Transformer) -> int:
    return sum(weights.size for weights in jax.tree.leaves(nnx.state(model, nnx.Param)))
