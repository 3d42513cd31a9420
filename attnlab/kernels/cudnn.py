"""NVIDIA's fused attention, as a kernel for the spans that its masks can express.

It calls the operations beneath `jax.nn.dot_product_attention`. That function takes no packed documents, and rounds
the log-sum-exp to the output's type, which is too coarse for entropy.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as fused
from jaxtyping import Array, Bool, Float, Int

from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs, Result
from attnlab.kernels.softmax import FLOOR, LOG2_E

SAMPLED_QUERIES = 128  # in each row. On these, the estimate of the entropy is compared with the exact value
TOLERATED_BITS = 0.005  # the most by which a head's mean entropy over that sample may be wrong
_WEIGHTLESS = 1e4  # a log-sum-exp so large that every weight recomputed from it is zero

type PerQuery = Float[Array, "batch heads queries"]
type Output = Float[Array, "batch queries heads value_dim"]


class Segments:
    """Each row cut into its documents and its runs of padding, as the spans show them.

    Padding has segments too, since cuDNN leaves a token that lies in no segment unwritten.
    """

    def __init__(self, inputs: KernelInputs, max_segments: int) -> None:
        self.max_segments = max_segments  # how many cuDNN's packed layout holds in each row
        start, end = inputs.start[:, 0], inputs.end[:, 0]
        self.is_real: Bool[Array, "batch queries"] = end > start
        follows_real = jnp.pad(self.is_real[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        opens_document = start == jnp.arange(start.shape[1])
        self.opens_segment = jnp.where(self.is_real, opens_document, follows_real)
        self.counts: Int[Array, "batch"] = self.opens_segment.sum(axis=1)

    def layout(self) -> tuple[Int[Array, "batch max_segments"], Int[Array, "batch max_segments+1"]]:
        """The segments' lengths and offsets, as cuDNN takes them. Unused entries are -1."""
        length = self.opens_segment.shape[1]
        is_before_segment = jnp.cumsum(self.opens_segment, axis=1)[..., None] <= jnp.arange(self.max_segments + 1)
        offsets = is_before_segment.sum(axis=1, dtype=jnp.int32)
        is_used = offsets < length
        return jnp.where(is_used[:, :-1], jnp.diff(offsets), -1), jnp.where(is_used, offsets, -1)

    def lse_index(self) -> tuple[Int[Array, "batch queries"], Int[Array, "batch queries"]]:
        """Where cuDNN keeps a token's log-sum-exp: its segment, counted through the batch, and its place in that."""
        position = jnp.arange(self.opens_segment.shape[1])
        in_earlier_rows = jnp.cumsum(self.counts) - self.counts
        segment = in_earlier_rows[:, None] + jnp.cumsum(self.opens_segment, axis=1) - 1
        segment_start = lax.cummax(jnp.where(self.opens_segment, position, 0), axis=1)
        return segment, position - segment_start


@dataclasses.dataclass(frozen=True)
class CuDnn:
    """cuDNN with one of its masks. The spans must be those of that mask, clipped to their documents.

    cuDNN needs a bound on a row's segments when it is compiled, whereas the packing is data. So each batch takes the
    first way that is right for it: cuDNN's plain layout, cuDNN's packed layout, or the fallback kernel.
    """

    causal: bool
    window: int | None
    max_segments: int | None  # in a row, or None if the call has no segment ids
    fallback: Kernel

    def forward(self, inputs: KernelInputs, with_stats: bool) -> Result:
        """The result has no largest logit, since cuDNN does not give out its running max."""
        out, lse = self._attend(inputs)
        return Result(out, lse, self._entropy(inputs, lse) if with_stats else jnp.full_like(lse, jnp.nan))

    def backward(self, inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
        return self._switch(
            inputs,
            on_cudnn=lambda segments: self._backward(inputs, cotangents, segments),
            on_fallback=lambda: self.fallback.backward(inputs, cotangents),
        )

    def _attend(self, inputs: KernelInputs) -> tuple[Output, PerQuery]:
        """The output and the log-sum-exp."""

        def on_fallback() -> tuple[Output, PerQuery]:
            result = self.fallback.forward(inputs, False)
            return result.out, result.lse

        return self._switch(inputs, lambda segments: self._forward(inputs, segments), on_fallback)

    def _entropy(self, inputs: KernelInputs, lse: PerQuery) -> PerQuery:
        """H = lse - scale * q . attention(q, k, v=k). XLA drops this second call wherever nothing reads the entropy.

        The output is rounded to 16 bits. Those errors cancel in a head's mean, unless its keys share a large offset.
        A sample of queries reveals that case, and the fallback kernel then gives the entropy.
        """
        mean_key, _ = self._attend(dataclasses.replace(inputs, v=inputs.k))
        mean_dot_product = (inputs.q.astype(jnp.float32) * mean_key.astype(jnp.float32)).sum(axis=-1).mT
        estimate = jnp.where(lse > FLOOR, lse - inputs.scoring.scale * LOG2_E * mean_dot_product, 0.0)

        sampled = slice(None, None, math.ceil(inputs.q.shape[1] / SAMPLED_QUERIES))
        sample = dataclasses.replace(
            inputs,
            q=inputs.q[:, sampled],
            start=inputs.start[..., sampled],
            end=inputs.end[..., sampled],
            query_positions=inputs.query_positions[..., sampled],
        )
        errors = estimate[..., sampled] - self.fallback.forward(sample, True).entropy
        real_queries = (sample.end > sample.start).sum()
        head_errors = errors.sum(axis=(0, 2)) / jnp.maximum(real_queries, 1)
        is_close = (jnp.abs(head_errors) < TOLERATED_BITS).all()
        return lax.cond(is_close, lambda: estimate, lambda: self.fallback.forward(inputs, True).entropy)

    def _switch[T](
        self, inputs: KernelInputs, on_cudnn: Callable[[Segments | None], T], on_fallback: Callable[[], T]
    ) -> T:
        """Takes the way that suits the batch's packing. For the plain layout, `on_cudnn` is given no segments."""
        if self.max_segments is None:
            return on_cudnn(None)
        segments = Segments(inputs, self.max_segments)
        rows_are_documents = (segments.counts == 1).all() & segments.is_real.all()
        if self.max_segments == 1:
            return lax.cond(rows_are_documents, lambda: on_cudnn(None), on_fallback)
        fits_packed_layout = segments.counts.max() <= self.max_segments
        way = jnp.where(rows_are_documents, 0, jnp.where(fits_packed_layout, 1, 2))
        return lax.switch(way, [lambda: on_cudnn(None), lambda: on_cudnn(segments), on_fallback])

    def _forward(self, inputs: KernelInputs, segments: Segments | None) -> tuple[Output, PerQuery]:
        operands, options = self._arguments(inputs, segments)
        options["is_training"] = True  # which makes it return the log-sum-exp
        out, lse = fused._dot_product_attention_fwd_impl(*operands, **options)
        if segments is None:
            return out, lse * LOG2_E
        segment, place = segments.lse_index()
        lse = jnp.where(segments.is_real[:, None], lse[segment, :, place].mT * LOG2_E, FLOOR)
        return jnp.where(segments.is_real[..., None, None], out, 0), lse

    def _backward(self, inputs: KernelInputs, cotangents: Cotangents, segments: Segments | None) -> Gradients:
        operands, options = self._arguments(inputs, segments)
        lse = cotangents.lse / LOG2_E
        if segments is not None:
            batch, heads, queries = lse.shape
            segment, place = segments.lse_index()
            by_segment = jnp.full((batch * segments.max_segments, heads, queries), _WEIGHTLESS, lse.dtype)
            lse = jnp.where(segments.is_real[:, None], lse, _WEIGHTLESS)
            lse = by_segment.at[segment, :, place].set(lse.mT, unique_indices=True)
        operands += (lse, cotangents.out, cotangents.d_out)
        return Gradients(*fused._dot_product_attention_bwd_impl(*operands, **options))

    def _arguments(self, inputs: KernelInputs, segments: Segments | None) -> tuple[Any, dict[str, Any]]:
        """The operands and the options that both passes take. JAX expects an empty array for an unused operand."""
        unused = jnp.zeros(0, inputs.q.dtype)
        if segments is None:
            lengths = offsets = unused
            mask = fused.MaskType.CAUSAL if self.causal else fused.MaskType.NO_MASK
        else:
            lengths, offsets = segments.layout()
            mask = fused.MaskType.PADDING_CAUSAL if self.causal else fused.MaskType.PADDING
        bias = page_table = unused
        # The lengths and the offsets come once for the queries and once for the keys.
        operands = inputs.q, inputs.k, inputs.v, bias, lengths, lengths, offsets, offsets, page_table, page_table
        return operands, {
            "scale": inputs.scoring.scale,
            "seed": 0,
            "dropout_rate": 0.0,
            "variadic_args": (False, False),  # there is no bias, and so no gradient of one
            "mask_type": mask,
            "layout": fused.AttentionLayout.BTNH.value,
            "sliding_window_length": self.window,
        }
