"""Checksums of trees of arrays. Orbax notices a missing byte, but not a changed one.

Each is a sum over words, so it is the same however the arrays are split among devices, and in NumPy.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # its multiples spread consecutive places over all 32 bits
_CHUNK = 1 << 16  # words that NumPy mixes at a time, which fit in the processor's cache


def checksum(tree: Any) -> UInt32[Any, ""]:
    """Each word is mixed with its place before the sum, so that no two changes cancel but by chance."""
    leaves = jax.tree.leaves(tree)
    return _checksum_on_devices(leaves) if isinstance(leaves[0], jax.Array) else _checksum_on_host(leaves)


def format_1_checksum(tree: Any) -> UInt32[Any, ""]:
    """The plain sum of the words."""
    leaves = jax.tree.leaves(tree)

    def plain_sum(arrays: list[Any]) -> Any:
        sums = [_words(x).sum(dtype=np.uint32) for x in arrays]
        return arrays[0].__array_namespace__().stack(sums).sum(dtype=np.uint32)

    return jax.jit(plain_sum)(leaves) if isinstance(leaves[0], jax.Array) else plain_sum(leaves)


def _checksum_on_devices(arrays: list[Array]) -> UInt32[Array, ""]:
    """One array at a time, so that only each distinct shape is compiled."""
    total: Any = np.uint32(0)
    first_place = 0
    for x in arrays:
        total = _add_array(total, x, np.uint32(first_place % 2**32))
        first_place += x.size
    return total


@jax.jit
def _add_array(total: UInt32[Array, ""], x: Array, first_place: UInt32[Array, ""]) -> UInt32[Array, ""]:
    places = first_place
    for axis in range(x.ndim):  # flattening would gather an array that is split
        stride = math.prod(x.shape[axis + 1 :])
        places += lax.broadcasted_iota(np.uint32, x.shape, axis) * np.uint32(stride % 2**32)
    return total + _mixed_sum(_words(x), places)


def _checksum_on_host(arrays: list[np.ndarray]) -> np.uint32:
    total = 0
    first_place = 0
    steps = np.arange(_CHUNK, dtype=np.uint32)
    for x in arrays:
        words = _words(np.ravel(x))
        for start in range(0, len(words), _CHUNK):
            chunk = words[start : start + _CHUNK]
            total += int(_mixed_sum(chunk, steps[: len(chunk)] + np.uint32(first_place % 2**32)))
            first_place += len(chunk)
    return np.uint32(total % 2**32)


def _words(x: Any) -> Any:
    return x.view(f"uint{8 * x.dtype.itemsize}")


def _mixed_sum(words: Any, places: Any) -> Any:
    """The mixing is MurmurHash3's last step. It is one to one, so a change to a single word is always seen."""
    x = words.astype(np.uint32) + places * _GOLDEN_RATIO
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)).sum(dtype=np.uint32)
