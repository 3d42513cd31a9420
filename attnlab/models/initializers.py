"""The sizes of fresh weights."""

import math

import jax
from flax import nnx


def initial_scale(fan_in: int) -> float:
    """The standard deviation of fresh weights. At GPT-2's width, it is GPT-2's 0.02."""
    return 0.55 / math.sqrt(fan_in)


def embedding_table(rows: int, width: int, rngs: nnx.Rngs) -> nnx.Param:
    """A fresh table of vectors, such as those of the tokens, of the positions or of a Perceiver's latents."""
    return nnx.Param(initial_scale(width) * jax.random.normal(rngs.params(), (rows, width)))
