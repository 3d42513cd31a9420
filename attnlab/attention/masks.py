"""Boolean masks, turned into spans as far as they can be.

Each query's spans are narrowed to the first and the last key that the mask shows it, so that kernels skip the blocks
outside. The usual masks (causal, padding, documents, windows) show each query one run of keys, the same in every head.
The narrowed spans then say everything, and no kernel reads the mask. Any other mask is read score by score, as a
`PairMask`, which only the XLA kernels can do.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from attnlab.attention.parts import Part, StandardMask
from attnlab.kernels import xla
from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs, Result, SplitLse, pad_to_multiples
from attnlab.kernels.scoring import PairMask
from attnlab.threads import in_own_thread

type Mask = Bool[Array, "#batch #heads #queries #keys"]
type Bound = Int[Array | np.ndarray, "#batch #queries"]  # a NumPy array if its values are known at trace time


class TracedMask(NamedTuple):
    """A mask of which only the running program can tell whether the narrowed spans express it."""

    pairs: PairMask
    is_spans: Bool[Array, ""]


def without_tracing[T](function: Callable[[Any], T], mask: Any) -> T:
    """`function(mask)`, such that a mask whose values are known keeps them known, even under `jit`.

    The function must use NumPy on a NumPy array. A new thread is outside any trace and any mesh.
    """
    return in_own_thread(lambda: function(mask)) if _is_concrete_jax_array(mask) else function(mask)


def _is_concrete_jax_array(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def enclosing_spans(mask: Mask, keys: int) -> tuple[Bound, Bound, Bool[Array, ""]]:
    """Each query's shortest [start, end) that holds all keys which any head sees, and whether the mask equals those.

    The results are NumPy arrays, unless the mask is traced or is spread over several hosts.
    """
    spans = without_tracing(lambda x: _enclosing_spans(x, keys), mask)
    is_on_this_host = _is_concrete_jax_array(mask) and mask.is_fully_addressable
    return jax.device_get(spans) if is_on_this_host else spans


def _enclosing_spans(mask: Mask, keys: int) -> tuple[Bound, Bound, Bool[Array, ""]]:
    """Written with array methods alone, so that NumPy computes it for a NumPy mask."""
    columns = mask.shape[3]
    in_any_head = mask.any(axis=1)
    sees_a_key = in_any_head.any(axis=-1)
    start = in_any_head.argmax(axis=-1)
    end = (columns - in_any_head[..., ::-1].argmax(axis=-1)) * sees_a_key
    is_spans = (mask.sum(axis=-1) == (end - start)[:, None]).all()
    return start, end * (keys // columns), is_spans  # A single column stands for all the keys.


def narrowed(part: Part, start: Bound, end: Bound) -> Part:
    """The part without its keys outside [start, end).

    Fewer keys break no promise of a part but `same_start`, which is therefore dropped unless no start can move.
    """
    keeps_starts = isinstance(start, np.ndarray) and not start.any()
    new_start = jnp.clip(start, part.start, part.end).astype(jnp.int32)
    new_end = jnp.clip(end, new_start, part.end).astype(jnp.int32)
    return dataclasses.replace(part, start=new_start, end=new_end, same_start=part.same_start if keeps_starts else None)


def narrowed_standard_mask(standard: StandardMask | None, start: Bound, end: Bound, keys: int) -> StandardMask | None:
    """What is left of a standard mask within these spans, if that is known to be a standard mask too."""
    if standard is None or not (isinstance(start, np.ndarray) and isinstance(end, np.ndarray)):
        return None
    if not start.any() and (end == keys).all():
        return standard
    causal_end = np.arange(keys) + 1
    if end.shape[1] != keys or (end != causal_end).any():
        return None
    window = int((end - start).max())
    if (start != np.maximum(causal_end - window, 0)).any():
        return None
    window = min(window, standard.window or keys)
    return StandardMask(causal=True, window=window if window < keys else None)


def count_shown(mask: Mask, part: Part, position: Int[Array, "batch queries"]) -> Int[Array, "batch #heads queries"]:
    """How many of the part's keys the mask shows each query, in memory that grows only as the mask's size."""
    _, _, rows, columns = mask.shape
    first_row, end_row = part.rows(position)
    if columns == 1:
        return mask[..., 0] * (end_row - first_row)[:, None]
    if rows > 1:
        return (mask & part.dense_mask(position, jnp.arange(columns))[:, None]).sum(axis=-1)

    # All queries share one row of the mask. So count by running sums over the keys that lie `step` apart.
    by_remainder = pad_to_multiples(mask[:, :, 0], 1, 1, part.step).reshape(*mask.shape[:2], -1, part.step)
    sums = jnp.pad(jnp.cumsum(by_remainder, axis=2), ((0, 0), (0, 0), (1, 0), (0, 0))).reshape(*mask.shape[:2], -1)

    def shown_before(row: Int[Array, "batch queries"]) -> Int[Array, "batch #heads queries"]:
        index = row * part.step + position % part.step
        return jnp.take_along_axis(sums, index[:, None], axis=2, mode="clip")

    return shown_before(end_row) - shown_before(first_row)


@dataclasses.dataclass(frozen=True)
class FusedIfSpans:
    """A kernel for a `TracedMask`. It runs `fused` without the mask if the spans express that, and XLA's otherwise."""

    fused: Kernel
    is_spans: Bool[Array, ""]

    def forward(self, inputs: KernelInputs, with_stats: bool) -> Result:
        def on_fused() -> Result:
            result = self.fused.forward(_without_mask(inputs), with_stats)
            # Both branches must return the same structure, and with a mask the XLA kernel splits its log-sum-exp.
            lse, remainder = SplitLse.parts_of(result.lse)
            return result._replace(lse=SplitLse(lse, jnp.zeros_like(lse) if remainder is None else remainder))

        return lax.cond(self.is_spans, on_fused, lambda: xla.forward(inputs, with_stats))

    def backward(self, inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
        return lax.cond(
            self.is_spans,
            lambda: self.fused.backward(_without_mask(inputs), cotangents),
            lambda: xla.backward(inputs, cotangents),
        )


def _without_mask(inputs: KernelInputs) -> KernelInputs:
    return dataclasses.replace(inputs, scoring=dataclasses.replace(inputs.scoring, mask=None))
