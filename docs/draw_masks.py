"""Draws images/masks.png from the masks that attention really uses: python docs/draw_masks.py"""

from pathlib import Path

import jax.numpy as jnp
from matplotlib.figure import Figure

import attnlab
from attnlab.attention import reference
from attnlab.bench.workloads import Workload

LENGTH = 32
VARIANTS = {
    "Causal()": attnlab.Causal(),
    "Window(6, sinks=2)": attnlab.Window(6, sinks=2),
    "Strided(4)": attnlab.Strided(4),
    "Dilated(5, 3)": attnlab.Dilated(5, 3),
    "Prefix(10)": attnlab.Prefix(10),
    "TopK(4)": attnlab.TopK(4),
    "Linformer(2, chunk=8, window=8)\nkeys, then summaries": attnlab.Linformer(2, chunk=8, window=8),
    "Perceiver(10), first layer": attnlab.Perceiver(10),
    "Window(6, causal=False)": attnlab.Window(6, causal=False),
    "Strided(4, causal=False)": attnlab.Strided(4, causal=False),
}

figure = Figure(figsize=(12, 5.4), layout="constrained")
for axes, (title, variant) in zip(figure.subplots(2, 5).flat, VARIANTS.items(), strict=True):
    workload = Workload(title, variant, 1, LENGTH, 1, 1, 8, jnp.float32)
    seen = reference.weights(workload.attention_inputs(workload.inputs()[0]))[0][0, 0] > 0
    axes.imshow(seen, cmap="Blues", vmin=-0.1, vmax=1.2)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=10)
figure.savefig(Path(__file__).parent / "images" / "masks.png", dpi=90)
