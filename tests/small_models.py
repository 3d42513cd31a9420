"""Models small enough to compile quickly."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from grids import grid

import attnlab
from attnlab import Causal, Dilated, Linformer, Model, Perceiver, Prefix, Strided, TopK, Window
from attnlab.models.build import abstract_model

POSITIONS = [attnlab.Sinusoidal(), attnlab.Learned(), attnlab.Rope(), attnlab.Alibi(), attnlab.NoPositions()]
CAUSAL = [
    Causal(),
    Window(5, sinks=2),
    Strided(4),
    Dilated(3, 2),
    Prefix(3),
    TopK(4),
    Linformer(2, chunk=4, window=5),
    Perceiver(20),
]
# RoPE and ALiBi act inside attention, so they go with the variants whose keys or queries have positions of their own.
CAUSAL_VARIANTS = grid(
    CAUSAL,
    POSITIONS,
    chosen=[
        "Causal-Sinusoidal",
        "Window-Rope",
        "Strided-NoPositions",
        "Dilated-Alibi",
        "Prefix-Learned",
        "TopK-Alibi",
        "Linformer-Rope",
        "Perceiver-Rope",
    ],
)


def small(**settings):
    return Model(**{"layers": 2, "width": 16, "heads": 2, "vocab_size": 20, "max_length": 24} | settings)


def randomised(config):
    """Every weight random, biases and gains too. NumPy makes them, which spares compiling the initialisers."""
    structure, state = nnx.split(abstract_model(config))
    rng = np.random.default_rng(0)
    return nnx.merge(structure, jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.3, x.shape), jnp.float32), state))
