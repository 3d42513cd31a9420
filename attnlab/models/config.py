"""The description of a model. Combinations that cannot work are refused here."""

import dataclasses
import functools
import math
from typing import Any, Literal

from flax import nnx

from attnlab.attention.backends import BackendName
from attnlab.attention.devices import current_device
from attnlab.attention.patterns import Causal, Full
from attnlab.checking import check_types, kept_by_run
from attnlab.errors import InputError, require_at_least
from attnlab.models.lora import Lora, Projection
from attnlab.models.mixers.base import LayerMixer, ModelSpec, Traits
from attnlab.models.mixers.traits import require_direction, traits_of
from attnlab.models.positions import PositionEncoding, Positions, Rope
from attnlab.models.positions.base import encoding_class

# These settings say how a model is computed, and do not change what it computes.
COMPUTE_SETTINGS = ("backend", "remat", "mlp_chunk", "scan_layers")

MAX_UNROLLED_LAYERS = 12  # up to this depth, compiling each layer by itself costs only seconds

_BIASED_PROJECTIONS = {
    "qkv": ("query", "key", "value"),
    "attention": ("query", "key", "value", "output"),
    "mlp": ("gate", "up", "down"),
}


@dataclasses.dataclass(frozen=True)
class Model:
    """The settings of a model. `attention` and `positions` may be tuples, which repeat through the layers."""

    shape: Literal["decoder", "encoder", "encoder_decoder"] = "decoder"
    attention: LayerMixer | ModelSpec | tuple[LayerMixer, ...] | None = None  # the token mixer. None: dense attention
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
    encoder_attention: LayerMixer | tuple[LayerMixer, ...] | None = None  # of an encoder-decoder
    encoder_layers: int | None = None  # None: as many as layers
    norm: Literal["rms", "layer"] = "rms"
    norm_first: bool = True  # True: pre-norm. False: post-norm, after the residual sum
    norm_epsilon: float = 1e-5
    activation: Literal["swiglu", "gelu"] = "swiglu"
    bias: bool | Literal["qkv", "attention", "mlp"] = False  # of all projections, or of only these
    tie_embeddings: bool = True
    dropout: float = 0.0
    dtype: Literal["auto", "float32", "bfloat16"] = kept_by_run("auto")  # of the computation; weights are float32
    remat: bool | Literal["full"] = False  # True keeps attention's output, and "full" only each block's input
    mlp_chunk: int | None = None  # the most tokens that an MLP takes at a time on one device
    scan_layers: bool | Literal["auto"] = "auto"  # "auto": in a model of more than MAX_UNROLLED_LAYERS layers
    backend: BackendName = "auto"
    lora: Lora | None = None
    # How far a query is from a window's sinks: as counted within the cache, as in StreamingLLM, or in the text.
    sink_positions: Literal["auto", "cache", "text"] = kept_by_run("cache")

    def __post_init__(self) -> None:
        check_types(self)
        self._check_sizes()
        self._check_mixers()
        self._check_positions()
        if self.shape == "encoder_decoder":
            self.encoder()  # constructing its description checks it
        elif self.encoder_attention is not None or self.encoder_layers is not None:
            raise InputError(
                f"Model.encoder_attention and encoder_layers belong to an encoder-decoder, not this {self.shape}."
            )

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def hidden_width(self) -> int:
        """The width inside the MLP."""
        if self.mlp_width:
            return self.mlp_width
        if self.activation == "gelu":
            return 4 * self.width
        # SwiGLU has three matrices where GELU has two, so it gets 8/3 of the width, rounded up to a multiple of 32.
        return 32 * math.ceil(self.width / 12)

    @property
    def traits(self) -> Traits:
        """The traits of all its token mixers together. In an encoder-decoder, they are the decoder's."""
        return Traits.combined([traits_of(each, self) for each in as_tuple(self.attention)])

    @property
    def unscored_prefix(self) -> int:
        """How many of a document's first positions see their own target, and so must not be scored."""
        return 0 if self.shape == "encoder" else self.traits.unscored_prefix

    @property
    def encodings(self) -> list[type[PositionEncoding]]:
        """The class of each entry in `positions`."""
        positions: tuple[Any, ...] = as_tuple(self.positions)
        return [encoding_class(each) for each in positions]

    @property
    def scans_layers(self) -> bool:
        """Whether training and evaluation stack the layers that repeat, and scan over them."""
        if self.scan_layers != "auto":
            return self.scan_layers
        return max(self.layers, self.encoder_layers or 0) > MAX_UNROLLED_LAYERS

    def with_dtype(self) -> "Model":
        """With the type that "auto" stands for here: bfloat16 on an accelerator that has it, and otherwise float32."""
        if self.dtype != "auto":
            return self
        # A CPU may trace a model that names an accelerator's backend, as a sweep does to check its arms.
        names_accelerator = self.backend not in ("auto", "xla", "reference")
        has_bfloat16 = current_device().has_bfloat16 or names_accelerator
        return dataclasses.replace(self, dtype="bfloat16" if has_bfloat16 else "float32")

    def has_bias(self, projection: Projection) -> bool:
        return projection in _BIASED_PROJECTIONS[self.bias] if isinstance(self.bias, str) else self.bias

    def encoder(self) -> "Model":
        """The description of an encoder-decoder's encoder."""
        return dataclasses.replace(
            self,
            shape="encoder",
            attention=self.encoder_attention,
            layers=self.encoder_layers or self.layers,
            encoder_attention=None,
            encoder_layers=None,
        )

    def layer(self, index: int) -> "Model":
        """This description, with only the token mixer and the position encoding of that layer."""
        attention = _cycled(self.attention, index)
        if attention is None or isinstance(attention, ModelSpec):
            attention = Full() if self.shape == "encoder" else Causal()
        return dataclasses.replace(self, attention=attention, positions=_cycled(self.positions, index))

    def require_length(self, length: int, limited: str) -> None:
        """Refuses a sequence that is longer than `max_length`, at which the things named in `limited` end."""
        if length > self.max_length:
            raise InputError(
                f"{limited} end at Model.max_length, {self.max_length}, so a length of {length} is unsupported."
            )

    def _check_sizes(self) -> None:
        require_at_least(1, self, "layers", "width", "heads", "kv_heads", "head_dim", "mlp_width", "vocab_size")
        require_at_least(1, self, "encoder_layers", "max_length", "max_documents", "mlp_chunk")
        require_at_least(1e-30, self, "norm_epsilon")
        if self.head_dim is None and self.width % self.heads:
            raise InputError(
                f"Model.heads ({self.heads}) must divide Model.width ({self.width}), unless Model.head_dim is set."
            )
        if self.heads % self.key_heads:
            raise InputError(f"Model.kv_heads ({self.kv_heads}) must divide Model.heads ({self.heads}).")
        if self.lora and "gate" in self.lora.targets and self.activation != "swiglu":
            raise InputError("Lora.targets has 'gate', and only a SwiGLU model has that projection.")
        if not 0 <= self.dropout < 1:
            raise InputError(f"Model.dropout must be at least 0 and less than 1, not {self.dropout}.")
        for name in ("attention", "positions"):
            count = len(as_tuple(getattr(self, name)))
            if not 1 <= count <= self.layers:
                raise InputError(f"Model.{name} lists {count} layers, but Model.layers is {self.layers}.")

    def _check_mixers(self) -> None:
        for description in as_tuple(self.attention):
            kind = description.func if isinstance(description, functools.partial) else description
            name = getattr(kind, "__name__", repr(kind))
            if callable(description) and not _is_subclass(kind, nnx.Module):
                raise InputError(f"Model.attention: {name} is no Flax layer. If it is a pattern, call it: {name}().")
            if _is_subclass(kind, PositionEncoding):
                raise InputError(f"Model.attention: {name} is a position encoding, which belongs in Model.positions.")
            require_direction(description, self)

    def _check_positions(self) -> None:
        for kind in self.encodings:
            name = getattr(kind, "__name__", repr(kind))
            if not _is_subclass(kind, PositionEncoding):
                raise InputError(
                    f"Model.positions: {name} is no subclass of attnlab.PositionEncoding. "
                    f"If it is a description, as Rope is, call it: {name}()."
                )
            if kind.serves_whole_model() and len(self.encodings) > 1:
                raise InputError(
                    "Positions that are added to the embeddings, as learned and sinusoidal ones are, or that are "
                    "shared by all layers, cannot differ by layer."
                )
            kind.check(self)


def as_tuple[T](value: T | tuple[T, ...]) -> tuple[T, ...]:
    return value if isinstance(value, tuple) else (value,)


def _cycled(value: Any, index: int) -> Any:
    entries = as_tuple(value)
    return entries[index % len(entries)]


def _is_subclass(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)
