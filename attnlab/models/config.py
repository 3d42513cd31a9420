"""The description of a model. Combinations that cannot work are refused here."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx

from attnlab.attention.backends import BackendName
from attnlab.attention.devices import current_device
from attnlab.attention.documents import Queries
from attnlab.attention.patterns import Causal, Full, Pattern, Prefix
from attnlab.checking import check_types, kept_by_run
from attnlab.errors import InputError, require_at_least
from attnlab.models.positions import Alibi, Learned, Positions, Rope, Sinusoidal
from attnlab.models.variants import LayerAttention, Linformer, Lora, Perceiver, Projection

COMPUTE_SETTINGS = ("backend", "remat", "mlp_chunk")  # they say how a model is computed, and not what it computes

_BIASED = {
    "qkv": ("query", "key", "value"),
    "attention": ("query", "key", "value", "output"),
    "mlp": ("gate", "up", "down"),
}


@dataclasses.dataclass(frozen=True)
class Model:
    """`attention` and `positions` may be tuples, which repeat through the layers."""

    shape: Literal["decoder", "encoder", "encoder_decoder"] = "decoder"
    attention: Perceiver | LayerAttention | tuple[LayerAttention, ...] | None = None  # None: dense
    positions: Positions | tuple[Positions, ...] = dataclasses.field(default_factory=Rope)
    layers: int = 4
    width: int = 128
    heads: int = 4
    kv_heads: int | None = None  # None: as many as heads
    head_dim: int | None = None  # None: width / heads
    mlp_width: int | None = None  # None: as many weights as a GELU layer of 4 * width has
    vocab_size: int | None = None  # None: the tokenizer's
    max_length: int = 256  # of learned positions, and of an encoder's Linformer or Perceiver
    max_documents: int = 4  # in one row of an encoder's batch
    encoder_attention: LayerAttention | tuple[LayerAttention, ...] | None = None  # of an encoder-decoder
    encoder_layers: int | None = None  # None: as many as layers
    norm: Literal["rms", "layer"] = "rms"
    norm_first: bool = True  # False: after the residual sum
    norm_epsilon: float = 1e-5
    activation: Literal["swiglu", "gelu"] = "swiglu"
    bias: bool | Literal["qkv", "attention", "mlp"] = False  # of all projections, or of only these
    tie_embeddings: bool = True
    dropout: float = 0.0
    dtype: Literal["auto", "float32", "bfloat16"] = kept_by_run("auto")  # of the computation; weights are float32
    remat: bool | Literal["full"] = False  # True keeps attention's output, and "full" only each block's input
    mlp_chunk: int | None = None  # the most tokens that an MLP takes at a time on one device
    backend: BackendName = "auto"
    lora: Lora | None = None
    # How far a query is from a window's sinks: as counted within the cache, as in StreamingLLM, or in the text.
    sink_positions: Literal["auto", "cache", "text"] = kept_by_run("cache")

    def __post_init__(self) -> None:
        check_types(self)
        sizes = ("layers", "width", "heads", "kv_heads", "head_dim", "mlp_width", "vocab_size", "encoder_layers")
        require_at_least(1, self, *sizes, "max_length", "max_documents", "mlp_chunk")
        require_at_least(1e-30, self, "norm_epsilon")
        if reason := next(self._obstacles(), None):
            raise InputError(reason)

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def hidden_width(self) -> int:
        return self.mlp_width or (4 * self.width if self.activation == "gelu" else -(-self.width // 12) * 32)

    @property
    def unscored_prefix(self) -> int:
        """How many of a document's first positions see their own target, and so must not be scored."""
        lengths = [spec.length - 1 for spec in _patterns(self.attention) if isinstance(spec, Prefix)]
        return 0 if self.shape == "encoder" else max([0, *lengths])

    def with_dtype(self) -> "Model":
        """With the type that "auto" stands for here: bfloat16 on an accelerator that has it, and otherwise float32."""
        if self.dtype != "auto":
            return self
        # A CPU may trace a model that names an accelerator's backend, as a sweep does to check its arms.
        is_narrow = current_device().has_bfloat16 or self.backend not in ("auto", "xla", "reference")
        return dataclasses.replace(self, dtype="bfloat16" if is_narrow else "float32")

    def has_bias(self, projection: Projection) -> bool:
        return projection in _BIASED[self.bias] if isinstance(self.bias, str) else self.bias

    def encoder(self) -> "Model":
        """The first half of an encoder-decoder."""
        layers, attention = self.encoder_layers or self.layers, self.encoder_attention
        changes: dict[str, Any] = {"encoder_attention": None, "encoder_layers": None}
        return dataclasses.replace(self, shape="encoder", attention=attention, layers=layers, **changes)

    def layer(self, index: int) -> "Model":
        """This description, with the one attention and position encoding of that layer."""
        attention: Any = _cycled(self.attention, index)
        if attention is None or isinstance(attention, Perceiver):
            attention = Full() if self.shape == "encoder" else Causal()
        return dataclasses.replace(self, attention=attention, positions=_cycled(self.positions, index))

    def _obstacles(self) -> Iterator[str]:
        attention, positions = as_tuple(self.attention), as_tuple(self.positions)
        if self.head_dim is None and self.width % self.heads:
            yield f"Model.heads ({self.heads}) must divide Model.width ({self.width}), unless Model.head_dim is set."
        for spec in attention:
            kind = spec.func if isinstance(spec, functools.partial) else spec
            if callable(spec) and not (isinstance(kind, type) and issubclass(kind, nnx.Module)):
                name = getattr(kind, "__name__", repr(kind))
                yield f"Model.attention: {name} is no Flax layer. If it is a pattern, call it: {name}()."
        if self.heads % self.key_heads:
            yield f"Model.kv_heads ({self.kv_heads}) must divide Model.heads ({self.heads})."
        if self.lora and "gate" in self.lora.targets and self.activation != "swiglu":
            yield "Lora.targets has 'gate', and only a SwiGLU model has that projection."
        if not 0 <= self.dropout < 1:
            yield f"Model.dropout must be at least 0 and less than 1, not {self.dropout}."
        for name, entries in (("attention", attention), ("positions", positions)):
            if not 1 <= len(entries) <= self.layers:
                yield f"Model.{name} lists {len(entries)} layers, but Model.layers is {self.layers}."
        if len(positions) > 1 and any(isinstance(each, Learned | Sinusoidal) for each in positions):
            yield "Learned and sinusoidal positions are added to the embeddings, so they cannot differ by layer."
        if self.head_width % 2 and any(isinstance(each, Rope) for each in positions):
            yield f"RoPE rotates pairs of channels, so the head width must be even, not {self.head_width}."
        if self.shape == "encoder_decoder":
            if isinstance(self.attention, Perceiver):
                yield "Perceiver serves a decoder or an encoder, not an encoder-decoder."
            self.encoder()
        elif self.encoder_attention is not None or self.encoder_layers is not None:
            yield f"Model.encoder_attention and encoder_layers belong to an encoder-decoder, not this {self.shape}."
        yield from self._encoder_obstacles() if self.shape == "encoder" else self._decoder_obstacles()

    def _encoder_obstacles(self) -> Iterator[str]:
        has_alibi = any(isinstance(each, Alibi) for each in as_tuple(self.positions))
        if isinstance(self.attention, Perceiver) and self.layers < 2:
            yield "Perceiver IO needs Model.layers of 2 or more: one reads the input and one writes the output."
        for spec in _patterns(self.attention):
            if isinstance(spec, Causal) or getattr(spec, "causal", False) is True:
                yield f"{spec} hides the text on the right, which an encoder needs. Use Full(), or causal=False."
            if has_alibi and isinstance(spec, Linformer | Perceiver):
                yield f"ALiBi needs distances, and the rows of an encoder's {type(spec).__name__} lie at none."

    def _decoder_obstacles(self) -> Iterator[str]:
        for spec in _patterns(self.attention):
            if not isinstance(spec, Prefix) and _looks_ahead(spec, self.max_length):
                yield f"{spec} lets a decoder see the tokens that it must predict. Use a causal form, or an encoder."


def as_tuple[T](value: T | tuple[T, ...]) -> tuple[T, ...]:
    return value if isinstance(value, tuple) else (value,)


def _cycled(value: Any, index: int) -> Any:
    return as_tuple(value)[index % len(as_tuple(value))]


def _patterns(attention: Any) -> Iterator[Any]:
    """Each layer's description, or for a user's layer the arguments that it is given."""
    for spec in as_tuple(attention):
        yield from spec.keywords.values() if isinstance(spec, functools.partial) else (spec,)


def _looks_ahead(pattern: Any, length: int) -> bool:
    if isinstance(pattern, type) or not isinstance(pattern, Pattern):
        return isinstance(pattern, Linformer) and not pattern.causal
    position = np.arange(length, dtype=np.int32)[None]
    queries: Any = Queries(position, np.zeros_like(position), np.full_like(position, length))  # type: ignore[arg-type]
    with jax.ensure_compile_time_eval():
        parts = [part for part in pattern.parts(queries) if part.memory is None]
    for part in parts:
        after = np.maximum(np.asarray(part.start), position + 1)
        if np.any(after + (position - after) % part.step < np.minimum(np.asarray(part.end), length)):
            return True
    return False
