"""NVIDIA's fused attention, as a kernel for the spans that its masks can express.

It calls the operations beneath `jax.nn.dot_product_attention`. That function takes no packed documents, and rounds
the log-sum-exp to the output's type, which is too coarse for entropy.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as fused
from jaxtyping import Array, Bool, Float, Int

from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs, Result
from attnlab.kernels.softmax import FLOOR, LOG2_E

SAMPLED_QUERIES = 128  # of each row, on which the estimate of entropy is held against the exact value
TOLERATED_BITS = 0.005  # of error in a head's mean entropy over that sample
_WEIGHTLESS = 1e4  # a log-sum-exp under which every weight is zero

type PerQuery = Float[Array, "batch heads queries"]


class Segments:
    """Each row cut into its documents and its runs of padding. Together they cover it, so cuDNN writes every token."""

    def __init__(self, problem: KernelInputs, max_segments: int) -> None:
        self.max_segments = max_segments  # that cuDNN's packed layout has room for, in each row
        start, end = problem.start[:, 0], problem.end[:, 0]
        self.real: Bool[Array, "batch queries"] = end > start
        follows_real = jnp.pad(self.real[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        self.opens = jnp.where(self.real, start == jnp.arange(start.shape[1]), follows_real)
        self.counts: Int[Array, "batch"] = self.opens.sum(axis=1)

    def layout(self) -> tuple[Int[Array, "batch max_segments"], Int[Array, "batch max_segments+1"]]:
        """The lengths and the offsets, each filled up with -1."""
        length = self.opens.shape[1]
        earlier = jnp.cumsum(self.opens, axis=1)[..., None] <= jnp.arange(self.max_segments + 1)
        offsets = earlier.sum(axis=1, dtype=jnp.int32)
        used = offsets < length
        return jnp.where(used[:, :-1], jnp.diff(offsets), -1), jnp.where(used, offsets, -1)

    def index(self) -> tuple[Int[Array, "batch queries"], Int[Array, "batch queries"]]:
        """Where cuDNN keeps a token's log-sum-exp: its segment, counted through the batch, and its place in that."""
        position = jnp.arange(self.opens.shape[1])
        segment = (jnp.cumsum(self.counts) - self.counts)[:, None] + jnp.cumsum(self.opens, axis=1) - 1
        return segment, position - lax.cummax(jnp.where(self.opens, position, 0), axis=1)


@dataclasses.dataclass(frozen=True)
class CuDnn:
    """The problem's spans must be those of this mask, clipped to their documents.

    cuDNN needs a bound on a row's segments when it is compiled, whereas the packing is data. So each batch takes the
    first way that is right for it: cuDNN's plain layout, cuDNN's packed layout, or the fallback kernel.
    """

    causal: bool
    window: int | None
    max_segments: int | None  # in a row. None: the call has no segment ids
    fallback: Kernel

    def forward(self, problem: KernelInputs, entropy: bool) -> Result:
        out, lse = self._attend(problem)
        return Result(out, lse, self._entropy(problem, lse) if entropy else jnp.full_like(lse, jnp.nan))

    def backward(self, problem: KernelInputs, upstream: Cotangents) -> Gradients:
        return self._switch(
            problem,
            functools.partial(self._backward, problem, upstream),
            functools.partial(self.fallback.backward, problem, upstream),
        )

    def _attend(self, problem: KernelInputs) -> tuple[Float[Array, "batch queries heads dim"], PerQuery]:
        return self._switch(
            problem,
            functools.partial(self._forward, problem),
            lambda: self.fallback.forward(problem, False)[:2],
        )

    def _entropy(self, problem: KernelInputs, lse: PerQuery) -> PerQuery:
        """H = lse - scale * q . attention(q, k, v=k). XLA drops this second call wherever nothing reads the entropy.

        The output is rounded to 16 bits. Those errors cancel in a head's mean, unless its keys share a large offset.
        A sample of queries reveals that case, and the fallback kernel then gives the entropy.
        """
        mean_key, _ = self._attend(dataclasses.replace(problem, v=problem.k))
        mean_score = (problem.q.astype(jnp.float32) * mean_key.astype(jnp.float32)).sum(axis=-1).mT
        estimate = jnp.where(lse > FLOOR, lse - problem.scoring.scale * LOG2_E * mean_score, 0.0)

        every = -(-problem.q.shape[1] // SAMPLED_QUERIES)
        sample = dataclasses.replace(
            problem,
            q=problem.q[:, ::every],
            start=problem.start[..., ::every],
            end=problem.end[..., ::every],
            query_positions=problem.query_positions[..., ::every],
        )
        errors = estimate[..., ::every] - self.fallback.forward(sample, True).entropy
        head_errors = errors.sum(axis=(0, 2)) / jnp.maximum((sample.end > sample.start).sum(), 1)
        is_close = (jnp.abs(head_errors) < TOLERATED_BITS).all()
        return lax.cond(is_close, lambda: estimate, lambda: self.fallback.forward(problem, True).entropy)

    def _switch[T](
        self, problem: KernelInputs, on_cudnn: Callable[[Segments | None], T], on_fallback: Callable[[], T]
    ) -> T:
        if self.max_segments is None:
            return on_cudnn(None)
        segments = Segments(problem, self.max_segments)
        is_plain = (segments.counts == 1).all() & segments.real.all()
        if self.max_segments == 1:
            return lax.cond(is_plain, lambda: on_cudnn(None), on_fallback)
        way = jnp.where(is_plain, 0, jnp.where(segments.counts.max() <= self.max_segments, 1, 2))
        return lax.switch(way, [lambda: on_cudnn(None), lambda: on_cudnn(segments), on_fallback])

    def _forward(self, problem: KernelInputs, segments: Segments | None) -> tuple[Array, PerQuery]:
        operands, options = self._arguments(problem, segments)
        options["is_training"] = True  # which makes it return the log-sum-exp
        out, lse = fused._dot_product_attention_fwd_impl(*operands, **options)
        if segments is None:
            return out, lse * LOG2_E
        segment, place = segments.index()
        lse = jnp.where(segments.real[:, None], lse[segment, :, place].mT * LOG2_E, FLOOR)
        return jnp.where(segments.real[..., None, None], out, 0), lse

    def _backward(self, problem: KernelInputs, upstream: Cotangents, segments: Segments | None) -> Gradients:
        operands, options = self._arguments(problem, segments)
        lse = upstream.lse / LOG2_E
        if segments is not None:
            segment, place = segments.index()
            by_segment = jnp.full((len(lse) * segments.max_segments, *lse.shape[1:]), _WEIGHTLESS, lse.dtype)
            lse = jnp.where(segments.real[:, None], lse, _WEIGHTLESS)
            lse = by_segment.at[segment, :, place].set(lse.mT, unique_indices=True)
        operands += (lse, upstream.out, upstream.d_out)
        return Gradients(*fused._dot_product_attention_bwd_impl(*operands, **options))

    def _arguments(self, problem: KernelInputs, segments: Segments | None) -> tuple[Any, dict[str, Any]]:
        """What both passes take. For the bias and the page tables, JAX expects an empty array."""
        unused = jnp.zeros(0, problem.q.dtype)
        if segments is None:
            lengths = offsets = unused
            mask = fused.MaskType.CAUSAL if self.causal else fused.MaskType.NO_MASK
        else:
            lengths, offsets = segments.layout()
            mask = fused.MaskType.PADDING_CAUSAL if self.causal else fused.MaskType.PADDING
        operands = problem.q, problem.k, problem.v, unused, lengths, lengths, offsets, offsets, unused, unused
        return operands, {
            "scale": problem.scoring.scale,
            "seed": 0,
            "dropout_rate": 0.0,
            "variadic_args": (False, False),  # there is no bias, and so no gradient of one
            "mask_type": mask,
            "layout": fused.AttentionLayout.BTNH.value,
            "sliding_window_length": self.window,
        }
