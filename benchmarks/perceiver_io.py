"""Perceiver IO encodes a million inputs into 512 latents: python -m benchmarks.perceiver_io"""

import resource
import time

import jax
import numpy as np

import attnlab

INPUTS, LATENTS = 1_000_000, 512

model = attnlab.build_model(attnlab.Model("encoder", attnlab.Perceiver(LATENTS), vocab_size=257, max_length=INPUTS))
tokens, start = np.random.default_rng(0).integers(257, size=(1, INPUTS)), time.perf_counter()
latents = np.asarray(jax.jit(lambda model, tokens: model.encode(tokens))(model, tokens))
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # kB on Linux
print(
    f"{latents.shape}, finite: {np.isfinite(latents).all()}, {seconds:.1f} s with compiling, {peak:.1f} GB at the peak"
)
