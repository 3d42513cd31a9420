"""Builds one layer's token mixer from its description."""

from typing import Any

import jax
from flax import nnx

from attnlab.models.attention import Attention
from attnlab.models.config import Model
from attnlab.models.mixers.base import MixerSpec


def build_mixer(config: Model, rngs: nnx.Rngs) -> nnx.Module:
    """`config` describes one layer, as `Model.layer` gives it. A bare pattern gets softmax attention."""
    description: Any = config.attention
    if isinstance(description, MixerSpec):
        mixer = description.build(config, rngs=rngs)
    elif callable(description):
        mixer = description(config, rngs=rngs)
    else:
        mixer = Attention(config, description, rngs=rngs)
    return with_arrays_as_state(mixer)


def with_arrays_as_state[M: nnx.Module](root: M) -> M:
    """Marks a module's bare arrays as state.

    Flax does that by itself unless they are traced, and they are traced whenever training builds a model.
    """
    for _, module in nnx.iter_modules(root):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(module, name, nnx.data(value))
    return root
