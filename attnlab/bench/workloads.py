"""The attention calls that are timed."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.attention.doctor.trial import Inputs
from attnlab.attention.inputs import AttentionInputs, prepare
from attnlab.attention.patterns import Causal, Dilated, Pattern, Prefix, Strided, TopK, Window
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.mixers.build import build_mixer
from attnlab.models.mixers.linformer import Linformer
from attnlab.models.mixers.perceiver import Perceiver
from attnlab.models.positions import NoPositions

type Variant = Pattern | Linformer | Perceiver

# Each variant that can be timed, as a function of the length.
VARIANTS: dict[str, Callable[[int], Variant]] = {
    "dense": lambda length: Causal(),
    "documents": lambda length: Causal(),
    "prefix": lambda length: Prefix(256),
    "window": lambda length: Window(256),
    "sinks": lambda length: Window(256, sinks=4),
    "dilated": lambda length: Dilated(256, 4),
    "strided": lambda length: Strided(2 ** math.floor(math.log2(length) / 2)),
    "linformer": lambda length: Linformer(rows=8, chunk=256, window=256),
    "perceiver": lambda length: Perceiver(512),
    "topk": lambda length: TopK(16),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    """One variant of attention at one size."""

    name: str
    variant: Variant
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    dtype: Any
    packed: bool = False  # whether a row holds several documents

    def segment_ids(self) -> Int[np.ndarray, "batch length"] | None:
        """For a packed workload, documents whose lengths are log-normal, with a median of 1,500."""
        if not self.packed:
            return None
        lengths = np.random.default_rng(0).lognormal(np.log(1500), 1.0, self.length // 100 + 1).astype(int) + 1
        ids = 1 + np.searchsorted(np.cumsum(lengths), np.arange(self.length), side="right")
        return np.tile(ids.astype(np.int32), (self.batch, 1))

    def inputs(self) -> tuple[Inputs, Float[Array, "batch queries heads dim"]]:
        """Random inputs, and a cotangent for the output."""
        # Only the last positions are queries if the model has outputs for only those, as Perceiver AR has.
        max_outputs = None if isinstance(self.variant, Pattern) else self._model().traits.max_outputs
        queries = min(max_outputs or self.length, self.length)

        def random(seed: int, length: int, heads: int) -> Array:
            return jax.random.normal(jax.random.key(seed), (self.batch, length, heads, self.dim), self.dtype)

        q = random(0, queries, self.heads)
        k = random(1, self.length, self.kv_heads)
        v = random(2, self.length, self.kv_heads)
        d_out = random(3, queries, self.heads)
        return Inputs(q, k, v, jax.device_put(self.segment_ids())), d_out

    def attention_inputs(self, inputs: Inputs) -> AttentionInputs:
        """What `attend` makes of its arguments: the spans, and any keys that the variant adds, such as summaries."""
        q, k, v, segment_ids = inputs
        if isinstance(self.variant, Pattern):
            return prepare(q, k, v, self.variant, segment_ids=segment_ids)
        # Any other variant has a layer. A probe catches what that gives to `attend`, and its result is dropped.
        layer: Any = build_mixer(self._model().layer(0), nnx.Rngs(0))
        context = Context.of(self.length, segment_ids, probe=lambda attention_inputs, _: attention_inputs)
        _, stats = layer.mix(q, k, v, context)
        return stats.observed

    def _model(self) -> Model:
        sizes: dict[str, Any] = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.dim}
        return Model(attention=self.variant, positions=NoPositions(), backend="xla", **sizes)
