"""What it costs to differentiate through the entropy: time at one length, and compiled memory at several.

python -m benchmarks.entropy_gradient
"""

import argparse
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

import attnlab
from attnlab.attention.patterns import Pattern
from attnlab.cli.main import positive
from attnlab.reports.tables import Table

HEADS = 4
DIM = 64
PATTERNS: dict[str, Pattern] = {"dense": attnlab.Causal(), "window of 256": attnlab.Window(256)}
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def compiled(pattern: Pattern, length: int, dtype: str, through_entropy: bool) -> jax.stages.Compiled:
    """The forward and backward passes. They return the entropy, whether or not the loss depends on it."""

    def loss(q: Array, k: Array, v: Array, d_out: Array) -> tuple[Array, Array]:
        out, stats = attnlab.attend(q, k, v, pattern, return_stats=True)
        entropy = stats.entropy.sum()
        return (out * d_out).sum(dtype=jnp.float32) + (entropy if through_entropy else 0), entropy

    x = jax.ShapeDtypeStruct((1, length, HEADS, DIM), dtype)
    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True)).lower(x, x, x, x).compile()


def time_row(pattern: Pattern, options: argparse.Namespace) -> list[str]:
    """Times both programs. They take turns, in alternating order, so that a machine's drift falls on both alike."""
    programs = {through: compiled(pattern, options.length, options.dtype, through) for through in (False, True)}
    shape = (1, options.length, HEADS, DIM)
    inputs = [jax.random.normal(key, shape, options.dtype) for key in jax.random.split(jax.random.key(0), 4)]
    clock = CLOCKS[options.clock]
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for round_index in range(options.rounds + 1):
        order = (False, True) if round_index % 2 else (True, False)
        for through_entropy in order:
            start = clock()
            jax.block_until_ready(programs[through_entropy](*inputs))
            if round_index > 0:  # the first round warms up
                seconds[through_entropy].append(clock() - start)
    ratios = [through / without for without, through in zip(seconds[False], seconds[True], strict=True)]
    milliseconds = [f"{1e3 * statistics.median(each):,.1f}" for each in seconds.values()]
    return [*milliseconds, f"{statistics.median(ratios) - 1:+.1%}"]


def memory_row(pattern: Pattern, length: int, dtype: str) -> list[str]:
    analyses: list[Any] = [compiled(pattern, length, dtype, through).memory_analysis() for through in (False, True)]
    return [f"{each.temp_size_in_bytes / 1e6:,.1f}" for each in analyses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=positive, default=32768, metavar="N", help="of the timed calls")
    parser.add_argument("--memory-lengths", nargs="*", type=positive, default=[8192, 32768, 131072], metavar="N")
    parser.add_argument("--rounds", type=positive, default=8, metavar="N")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu is steadier on a busy machine with no GPU")
    options = parser.parse_args()
    columns = ["entropy only returned", "entropy differentiated"]
    rows = [[name, *time_row(pattern, options)] for name, pattern in PATTERNS.items()]
    title = f"Both passes on [1, {options.length}, {HEADS}, {DIM}], in median milliseconds"
    print(Table(title, ["pattern", *columns, "median of the rounds' differences"], rows).text())
    rows = [
        [name, f"{length:,}", *memory_row(pattern, length, options.dtype)]
        for name, pattern in PATTERNS.items()
        for length in options.memory_lengths
    ]
    if rows:
        print(Table("Temporary megabytes, as compiled", ["pattern", "tokens", *columns], rows).text())


if __name__ == "__main__":
    main()
