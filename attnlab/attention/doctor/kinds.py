"""Kinds of call. Calls of one kind take the same paths through a kernel, so one example is checked for them all."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from attnlab.attention.backends.fused import TILE
from attnlab.attention.devices import Device
from attnlab.attention.doctor.trial import Inputs
from attnlab.attention.inputs import AttentionInputs, prepare
from attnlab.attention.patterns import Causal, Full, Pattern, Prefix, Strided, Window
from attnlab.threads import in_own_thread

LENGTHS = (512, 4096, 32768)
RAGGED = 37  # tokens short of one of those, for calls whose length is no multiple of a tile
_HEADS = 4
_TOKENS = 65536  # in an example's batch on an accelerator, which is enough to fill it
_SINKS = 4
_MAX_STRIDE = 1024  # with a longer one, the example would be mostly padding

ONE_DOCUMENT, PACKED, FRAGMENTED = "one document", "packed", "fragmented"  # what each row of an example holds


@dataclasses.dataclass(frozen=True)
class CallKind:
    # "spans" stands for all that is not named here: sinks, a prefix, cached keys, a user's pattern, and so on.
    pattern: Literal["full", "causal", "window", "strided", "spans"]
    length: int
    head_dim: int
    dtype: str = "bfloat16"
    reach: int | None = None  # the window, or the stride
    grouped: bool = False  # several query heads read each key/value head
    packed: bool = False
    score_mod: bool = False
    entropy_gradient: bool = False  # the loss depends on the entropy, which only a backward pass finds out

    @classmethod
    def of(cls, call: AttentionInputs) -> "CallKind":
        """Lengths are rounded to the nearest of LENGTHS, and windows and strides to a power of 4."""
        _, queries, heads, head_dim = call.q.shape
        _, keys, kv_heads, _ = call.key_shape(call.parts[0])
        lengths = LENGTHS if call.q.dtype.itemsize == 2 else LENGTHS[:-1]  # float32 is too slow to time at the last
        length = min(lengths, key=lambda each: abs(math.log(each / keys)))
        pattern, reach = _pattern_and_reach(call)
        longest = min(length // 2, _MAX_STRIDE) if pattern == "strided" else length // 2
        return cls(
            pattern=pattern,
            length=length - RAGGED if queries % TILE or keys % TILE else length,
            head_dim=head_dim,
            dtype=call.q.dtype.name,
            reach=reach and min(4 ** max(round(math.log(reach, 4)), 1), longest),
            grouped=heads > kv_heads,
            packed=call.packed,
            score_mod=call.scoring.score_mod is not None,
        )

    def __str__(self) -> str:
        pattern = f"{self.pattern} {self.reach}" if self.reach else self.pattern
        options = [name for name in ("grouped", "packed", "score_mod", "entropy_gradient") if getattr(self, name)]
        return ", ".join([pattern, f"{self.length} tokens", f"head width {self.head_dim}", self.dtype, *options])

    def call(self, inputs: Inputs) -> AttentionInputs:
        """The example of this kind."""
        score_mod = _example_score_mod if self.score_mod else None
        return prepare(
            inputs.q, inputs.k, inputs.v, self._pattern(), segment_ids=inputs.segment_ids, score_mod=score_mod
        )

    def shapes(self, device: Device) -> Inputs:
        """A second sequence shows whether a kernel keeps the sequences apart."""
        batch = 2 if device.platform == "cpu" else _TOKENS // self.length
        q = jax.ShapeDtypeStruct((batch, self.length, _HEADS, self.head_dim), self.dtype)
        k = q.update(shape=(batch, self.length, _HEADS // 2, self.head_dim)) if self.grouped else q
        return Inputs(q, k, k, jax.ShapeDtypeStruct((batch, self.length), jnp.int32) if self.packed else None)  # type: ignore[arg-type]

    def abstract_call(self, device: Device) -> AttentionInputs:
        """The example, with shapes in place of arrays."""
        return in_own_thread(lambda: jax.eval_shape(self.call, self.shapes(device)))

    def packings(self, batch: int) -> dict[str, Int[np.ndarray, "batch length"] | None]:
        """The segment ids to check with. Rows differ, and end in padding."""
        if not self.packed:
            return {ONE_DOCUMENT: None}
        rng = np.random.default_rng(0)

        def rows_of(documents: int) -> np.ndarray:
            ends = np.sort(rng.integers(self.length, size=(batch, documents)), axis=1)
            ends[:, -1] = self.length - rng.integers(1, 20, size=batch)
            ids = np.stack([1 + np.searchsorted(np.sort(row), np.arange(self.length), side="right") for row in ends])
            return (ids % (documents + 1)).astype(np.int32)

        return {ONE_DOCUMENT: np.ones((batch, self.length), np.int32), PACKED: rows_of(12), FRAGMENTED: rows_of(100)}

    def _pattern(self) -> Pattern:
        match self.pattern, self.reach:
            case "window", int(reach):
                return Window(reach)
            case "strided", int(reach):
                return Strided(reach)
            case "spans", int(reach):
                return Window(reach, sinks=_SINKS)
            case "spans", None:
                return Prefix(_SINKS)
        return Full() if self.pattern == "full" else Causal()


def _pattern_and_reach(
    call: AttentionInputs,
) -> tuple[Literal["full", "causal", "window", "strided", "spans"], int | None]:
    if call.mask is not None:
        return "window" if call.mask.window else "causal" if call.mask.causal else "full", call.mask.window
    if (step := max(part.step for part in call.parts)) > 1:
        return "strided", step
    return "spans", call.parts[0].reach


def _example_score_mod(score: Array, head: Array, query: Array, key: Array) -> Array:
    """It reads every argument and is not linear, but it is gentle enough to leave weight on distant keys."""
    return 4 * jnp.tanh(score / 4) + 0.25 * ((query - key + head) & 3)


def usual_on(device: Device) -> list[CallKind]:
    """What `attnlab doctor` checks unless it is given a config. The calls that models make come first."""
    if device.platform == "cpu":
        return [
            CallKind("causal", 512, 64, "float32", packed=True),
            CallKind("spans", 512 - RAGGED, 64, "float32", reach=64, grouped=True, score_mod=True),
        ]
    return [
        CallKind("causal", 32768, 128, packed=True),
        CallKind("window", 32768, 128, reach=1024, packed=True),
        CallKind("causal", 4096, 128),
        CallKind("causal", 32768, 128),
        CallKind("window", 32768, 128, reach=1024),
        CallKind("spans", 32768, 128, reach=1024),
        CallKind("strided", 32768, 128, reach=256),
        CallKind("causal", 4096 - RAGGED, 64, grouped=True, packed=True, score_mod=True),
        CallKind("causal", 4096, 128, packed=True, entropy_gradient=True),
    ]
