"""Kinds of call. Calls of one kind take the same paths through a kernel, so one example is checked for them all."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from attnlab.attention.backends.fused import LENGTH_MULTIPLE
from attnlab.attention.devices import Device
from attnlab.attention.doctor.trial import Inputs
from attnlab.attention.inputs import AttentionInputs, prepare
from attnlab.attention.patterns import Causal, Full, Pattern, Prefix, Strided, Window
from attnlab.threads import in_own_thread

LENGTHS = (512, 4096, 32768)
FLOAT32_LENGTHS = (512, 4096)  # float32 is too slow to time at the longest
RAGGED = 37  # an example is this many tokens shorter if its calls' lengths are no multiple of a block
_HEADS = 4
_TOKENS = 65536  # in an example's batch on an accelerator, which is enough to fill it
_SINKS = 4
_MAX_STRIDE = 1024  # with a longer one, the example would be mostly padding
_DROPOUT_RATE = 0.25

# The packings: what each row of an example holds.
ONE_DOCUMENT = "one document"
PACKED = "packed"
FRAGMENTED = "fragmented"

# "spans" stands for every pattern that is not named here: sinks, a prefix, cached keys, a user's pattern, and so on.
type PatternName = Literal["full", "causal", "window", "strided", "spans"]


@dataclasses.dataclass(frozen=True)
class CallKind:
    """All that decides which variant of a kernel a call compiles, and roughly how fast that is.

    Attributes:
        reach: the window, or the stride.
        value_dim: the width of the values, if it differs from `head_dim`.
        grouped: several query heads read each key/value head.
        packed: the call has segment ids.
        entropy_gradient: the loss depends on the entropy. That is known only once a backward pass is traced.
    """

    pattern: PatternName
    length: int
    head_dim: int
    dtype: str = "bfloat16"
    reach: int | None = None
    value_dim: int | None = None
    grouped: bool = False
    packed: bool = False
    score_mod: bool = False
    dropout: bool = False
    entropy_gradient: bool = False

    @classmethod
    def of(cls, inputs: AttentionInputs) -> "CallKind":
        """The kind of a call. Its length is rounded to one of LENGTHS, and a window or a stride to a power of 4."""
        _, queries, heads, head_dim = inputs.q.shape
        _, keys, kv_heads, _ = inputs.key_shape(inputs.parts[0])
        value_dim = inputs.v.shape[3]
        lengths = LENGTHS if inputs.q.dtype.itemsize == 2 else FLOAT32_LENGTHS
        length = min(lengths, key=lambda each: abs(math.log(each / keys)))
        is_ragged = queries % LENGTH_MULTIPLE or keys % LENGTH_MULTIPLE

        pattern, reach = _pattern_and_reach(inputs)
        if reach:
            longest = min(length // 2, _MAX_STRIDE) if pattern == "strided" else length // 2
            reach = min(4 ** max(round(math.log(reach, 4)), 1), longest)
        return cls(
            pattern=pattern,
            length=length - RAGGED if is_ragged else length,
            head_dim=head_dim,
            dtype=inputs.q.dtype.name,
            reach=reach,
            value_dim=None if value_dim == head_dim else value_dim,
            grouped=heads > kv_heads,
            packed=inputs.packed,
            score_mod=inputs.scoring.score_mod is not None,
            dropout=inputs.scoring.dropout is not None,
        )

    def __str__(self) -> str:
        """The name under which verdicts and a run's choices are stored, so it must show every field."""
        words = [f"{self.pattern} {self.reach}" if self.reach else self.pattern]
        words += [f"{self.length} tokens", f"head width {self.head_dim}"]
        if self.value_dim is not None:
            words.append(f"value width {self.value_dim}")
        words.append(self.dtype)
        words += [name for name, value in vars(self).items() if value is True]
        return ", ".join(words)

    def example(self, tensors: Inputs) -> AttentionInputs:
        """The call that is checked for this kind. Stand-ins replace the user's score_mod and dropout rate."""
        options: dict[str, Any] = {"segment_ids": tensors.segment_ids}
        if self.score_mod:
            options["score_mod"] = _example_score_mod
        if self.dropout:
            options |= {"dropout_rate": _DROPOUT_RATE, "dropout_key": jax.random.key(0)}
        return prepare(tensors.q, tensors.k, tensors.v, self._pattern(), **options)

    def shapes(self, device: Device) -> Inputs:
        """The example's shapes. Even on a CPU it has two sequences, to show whether a kernel keeps them apart."""
        batch = 2 if device.platform == "cpu" else _TOKENS // self.length
        kv_heads = _HEADS // 2 if self.grouped else _HEADS

        def shape(dtype: str, *last_axes: int) -> Any:
            return jax.ShapeDtypeStruct((batch, self.length, *last_axes), dtype)

        return Inputs(
            q=shape(self.dtype, _HEADS, self.head_dim),
            k=shape(self.dtype, kv_heads, self.head_dim),
            v=shape(self.dtype, kv_heads, self.value_dim or self.head_dim),
            segment_ids=shape("int32") if self.packed else None,
        )

    def abstract_example(self, device: Device) -> AttentionInputs:
        """The example, with shapes in place of arrays."""
        return in_own_thread(lambda: jax.eval_shape(self.example, self.shapes(device)))

    def packings(self, batch: int) -> dict[str, Int[np.ndarray, "batch length"] | None]:
        """The segment ids to check with. Where a row has several documents, they vary by row and end in padding."""
        if not self.packed:
            return {ONE_DOCUMENT: None}
        rng = np.random.default_rng(0)

        def rows_of(documents: int) -> np.ndarray:
            ends = np.sort(rng.integers(self.length, size=(batch, documents)), axis=1)
            ends[:, -1] = self.length - rng.integers(1, 20, size=batch)
            ends_passed = (np.arange(self.length)[:, None] >= ends[:, None]).sum(axis=-1)
            return np.where(ends_passed < documents, ends_passed + 1, 0).astype(np.int32)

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


def _pattern_and_reach(inputs: AttentionInputs) -> tuple[PatternName, int | None]:
    if inputs.standard_mask is not None:
        if inputs.standard_mask.window:
            return "window", inputs.standard_mask.window
        return ("causal" if inputs.standard_mask.causal else "full"), None
    if (step := max(part.step for part in inputs.parts)) > 1:
        return "strided", step
    return "spans", inputs.parts[0].reach


def _example_score_mod(score: Array, head: Array, query: Array, key: Array) -> Array:
    """A score_mod that reads every argument and is not linear, but is gentle enough to leave weight on distant keys."""
    return 4 * jnp.tanh(score / 4) + 0.25 * ((query - key + head) & 3)


def usual_on(device: Device) -> list[CallKind]:
    """What `attnlab doctor` checks unless it is given a config. The calls that models make come first."""
    if device.platform == "cpu":
        return [
            CallKind("causal", 512, 64, "float32", packed=True),
            CallKind("spans", 512 - RAGGED, 64, "float32", reach=64, grouped=True, score_mod=True),
        ]
    kinds = [
        CallKind("causal", 32768, 128, packed=True),
        CallKind("window", 32768, 128, reach=1024, packed=True),
        CallKind("causal", 4096, 128),
        CallKind("causal", 32768, 128),
        CallKind("window", 32768, 128, reach=1024),
        CallKind("spans", 32768, 128, reach=1024),
        CallKind("strided", 32768, 128, reach=256),
        CallKind("causal", 4096 - RAGGED, 64, grouped=True, packed=True, score_mod=True),
        CallKind("causal", 4096, 128, packed=True, entropy_gradient=True),
        CallKind("causal", 4096, 192, value_dim=128, packed=True),  # the widths of DeepSeek's latent attention
    ]
    if device.platform == "gpu":  # a TPU has no fused kernel with dropout
        kinds.append(CallKind("causal", 4096, 64, dropout=True))
    return kinds
