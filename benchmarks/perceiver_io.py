"""Perceiver IO encodes a million inputs into 512 latents: python -m benchmarks.perceiver_io"""

import resource
import time

import jax
import numpy as np

import attnlab

INPUTS = 1_000_000
LATENTS = 512


def main() -> None:
    config = attnlab.Model("encoder", attnlab.Perceiver(LATENTS), vocab_size=257, max_length=INPUTS)
    model = attnlab.build_model(config)
    tokens = np.random.default_rng(0).integers(257, size=(1, INPUTS))

    start = time.perf_counter()
    latents = np.asarray(jax.jit(lambda model, tokens: model.encode(tokens))(model, tokens))
    seconds = time.perf_counter() - start
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux gives kilobytes
    is_finite = np.isfinite(latents).all()
    print(f"{latents.shape}, finite: {is_finite}, {seconds:.1f} s with compiling, {peak_gb:.1f} GB at the peak")


if __name__ == "__main__":
    main()
