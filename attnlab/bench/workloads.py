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
from attnlab.models.mixers.linformer import Linformer, LinformerAttention
from attnlab.models.mixers.perceiver import Perceiver
from attnlab.models.positions import NoPositions

type Variant = Pattern | Linformer | Perceiver

VARIANTS: dict[str, Callable[[int], Variant]] = {  # of the length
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
    name: str
    variant: Variant
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    dtype: Any
    packed: bool = False

    def segment_ids(self) -> Int[np.ndarray, "batch length"] | None:
        """Documents whose lengths are log-normal, with a median of 1,500."""
        if not self.packed:
            return None
        lengths = np.random.default_rng(0).lognormal(np.log(1500), 1.0, self.length // 100 + 1).astype(int) + 1
        ids = 1 + np.searchsorted(np.cumsum(lengths), np.arange(self.length), side="right")
        return np.tile(ids.astype(np.int32), (self.batch, 1))

    def inputs(self) -> tuple[Inputs, Float[Array, "batch queries heads dim"]]:
        """With the output's gradient. Perceiver AR's queries are its latents."""
        queries = min(self.variant.latents, self.length) if isinstance(self.variant, Perceiver) else self.length
        sizes = [(queries, self.heads), *[(self.length, self.kv_heads)] * 2, (queries, self.heads)]
        q, k, v, d_out = (
            jax.random.normal(jax.random.key(seed), (self.batch, *size, self.dim), self.dtype)
            for seed, size in enumerate(sizes)
        )
        return Inputs(q, k, v, jax.device_put(self.segment_ids())), d_out

    def call(self, inputs: Inputs) -> AttentionInputs:
        """What `attend` first makes of its arguments: the spans, and for Linformer the summaries too."""
        q, k, v, segment_ids = inputs
        if not isinstance(self.variant, Linformer):
            pattern = Causal() if isinstance(self.variant, Perceiver) else self.variant
            return prepare(q, k, v, pattern, segment_ids=segment_ids)
        sizes: dict[str, Any] = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.dim}
        config = Model(positions=NoPositions(), backend="xla", **sizes)  # only the call is kept, not its result
        layer = LinformerAttention(config, self.variant, rngs=nnx.Rngs(0))
        return layer.mix(q, k, v, Context.of(self.length, segment_ids, probe=lambda call, _: call))[1].observed
