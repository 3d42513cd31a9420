"""Checksums of trees of arrays. They are needed because orbax notices a missing byte, but not a changed one.

A checksum is a sum modulo 2^32 over the arrays' elements, each read as an unsigned integer (a "word"). A sum does not
depend on the order of its terms, so the result is the same however the arrays are sharded, and the same in NumPy.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Multiplying by it spreads consecutive indices over all 32 bits.
_CHUNK_WORDS = 1 << 16  # NumPy mixes this many words at a time, so that they fit in the processor's cache.


def checksum(tree: Any) -> UInt32[Any, ""]:
    """The checksum that checkpoints are saved with. The leaves are all JAX arrays or all NumPy arrays.

    Each word is hashed together with its index in the whole tree before the sum. Two changes, such as a swap of two
    values, therefore cancel only by chance.
    """
    arrays = _real_arrays(tree)
    if arrays and isinstance(arrays[0], jax.Array):
        return _checksum_on_devices(arrays)
    return _checksum_on_host(arrays)


def format_1_checksum(tree: Any) -> UInt32[Any, ""]:
    """The checksum that runs of format 1 were saved with: the plain sum of the words."""

    def plain_sum(arrays: list[Any]) -> Any:
        numpy = arrays[0].__array_namespace__()
        sums = [_as_words(x).sum(dtype=np.uint32) for x in arrays]
        return numpy.stack(sums).sum(dtype=np.uint32)

    arrays = jax.tree.leaves(tree)
    if isinstance(arrays[0], jax.Array):
        return jax.jit(plain_sum)(arrays)
    return plain_sum(arrays)


def _real_arrays(tree: Any) -> list[Any]:
    """The leaves of a tree, with each complex one split into its real and imaginary parts."""
    arrays = []
    for x in jax.tree.leaves(tree):
        arrays += [x.real, x.imag] if np.iscomplexobj(x) else [x]
    return arrays


def _checksum_on_devices(arrays: list[Array]) -> UInt32[Array, ""]:
    """Adds one array at a time, so that XLA compiles a small program for each shape and none for the whole tree."""
    total: Any = np.uint32(0)
    first_index = 0
    for x in arrays:
        # Each sum is waited for. With dozens of collectives queued at once, XLA's CPU runtime deadlocks.
        total = _add_array(total, x, np.uint32(first_index % 2**32)).block_until_ready()
        first_index += x.size
    return total


@jax.jit
def _add_array(total: UInt32[Array, ""], x: Array, first_index: UInt32[Array, ""]) -> UInt32[Array, ""]:
    # The flat indices are built axis by axis, because flattening a sharded array would gather it.
    indices = first_index
    for axis in range(x.ndim):
        stride = math.prod(x.shape[axis + 1 :])
        indices += lax.broadcasted_iota(np.uint32, x.shape, axis) * np.uint32(stride % 2**32)
    return total + _sum_of_hashes(_as_words(x), indices)


def _checksum_on_host(arrays: list[np.ndarray]) -> UInt32[np.ndarray, ""]:
    total = 0
    first_index = 0
    offsets = np.arange(_CHUNK_WORDS, dtype=np.uint32)
    for x in arrays:
        words = _as_words(np.ravel(x))
        for start in range(0, len(words), _CHUNK_WORDS):
            chunk = words[start : start + _CHUNK_WORDS]
            indices = offsets[: len(chunk)] + np.uint32(first_index % 2**32)
            total += int(_sum_of_hashes(chunk, indices))
            first_index += len(chunk)
    return np.asarray(total % 2**32, np.uint32)


def _as_words(x: Any) -> Any:
    return x.view(f"uint{8 * x.dtype.itemsize}")


def _sum_of_hashes(words: Any, indices: Any) -> Any:
    """The hash is MurmurHash3's finaliser. It is one to one, so a change to a single word always changes the sum."""
    x = words.astype(np.uint32) + indices * _GOLDEN_RATIO
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)).sum(dtype=np.uint32)
