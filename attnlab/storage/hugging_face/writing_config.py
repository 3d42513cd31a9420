"""Converts a `Model` into a config.json, if transformers has an architecture that computes the same.

Patterns, position encodings and RoPE scalings are recognised by their exact type. A subclass may compute something
else under the same settings, so it is refused like any other class that transformers lacks.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from attnlab.attention.patterns import Causal, Window
from attnlab.data.tokenizer_files import Settings
from attnlab.errors import InputError
from attnlab.models.config import Model, as_tuple
from attnlab.models.positions import Learned, Llama3Scaling, Rope, YarnScaling
from attnlab.storage.hugging_face.reading_config import (
    FULL_ATTENTION,
    LLAMA_BIASES,
    ORIGINAL_LENGTH,
    SCALINGS,
    SLIDING_ATTENTION,
    read_config,
)

_ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
}
_ROPE_TYPE_OF_CLASS = {scaling.scaling_class: rope_type for rope_type, scaling in SCALINGS.items()}

# These settings of a base describe its files, and would be wrong for the files that an export writes.
_FILE_SETTINGS = ("auto_map", "torch_dtype", "tokenizer_class", "transformers_weights", "_name_or_path")
# These settings of a base could contradict those of a changed model. Each is another name for a setting that
# `write_config` writes, or is one that it writes only for some models.
_SUPERSEDED_SETTINGS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "rope_parameters",
    "partial_rotary_factor",
    ORIGINAL_LENGTH,
    "sliding_window",
    "use_sliding_window",
    "layer_types",
    "attention_chunk_size",
)


def write_config(config: Model, base_family: str | None = None) -> Settings:
    """The contents of this model's config.json. A model that transformers cannot express is refused with the reason.

    Where two families compute the same, as a dense Mistral and a Llama do, `base_family` is kept.
    """
    if reason := next(_unsupported_reasons(config), None):
        raise InputError(f"transformers has no GPT-2, Llama, Mistral or Qwen2 form of this model: {reason}.")
    is_gpt2 = type(config.layer(0).positions) is Learned
    settings = _gpt2(config) if is_gpt2 else _llama_like(config, base_family)
    return {
        "architectures": [_ARCHITECTURES[settings["model_type"]]],
        **settings,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tie_embeddings,
        "dtype": "float32",
    }


def find_base(config: Model, settings: Settings) -> Model | None:
    """The model of the config.json `settings`, if `config` has its sizes, as it does if it was tuned from that."""
    try:
        base = read_config(settings)
    except InputError:
        return None
    sizes = ("layers", "width", "heads", "key_heads", "hidden_width", "vocab_size", "activation")
    return base if all(getattr(base, name) == getattr(config, name) for name in sizes) else None


def write_config_over(config: Model, base: Model, base_settings: Settings) -> Settings:
    """The config.json of a model that comes from `base`: the base's own, with whatever `config` changes."""
    family = base_settings["model_type"]
    kept = {name: value for name, value in base_settings.items() if name not in _FILE_SETTINGS}
    written = write_config(config, family)
    if written == write_config(base, family):
        return kept | {"architectures": [_ARCHITECTURES[family]], "dtype": written["dtype"]}
    return {name: value for name, value in kept.items() if name not in _SUPERSEDED_SETTINGS} | written


def with_full_length(config: Model, base: Model | None, trained_length: int) -> Model:
    """Raises a RoPE model's `max_length` to its trained length, and to the length that a new RoPE scaling is for."""
    rope = config.layer(0).positions
    if not isinstance(rope, Rope):
        return config
    length = max(config.max_length, trained_length)
    scaling_is_new = base is None or rope.scaling != getattr(base.positions, "scaling", None)
    if scaling_is_new and isinstance(rope.scaling, YarnScaling | Llama3Scaling):
        length = max(length, round(rope.scaling.factor * rope.scaling.original_length))
    return dataclasses.replace(config, max_length=length)


def _unsupported_reasons(config: Model) -> Iterator[str]:
    """Why none of the families can express this model. Take only the first, since each check relies on those before."""
    if config.shape != "decoder":
        yield f"they are decoders, and this is an {config.shape}"
    for mixer in as_tuple(config.attention):
        is_dense = mixer is None or type(mixer) is Causal
        is_plain_window = type(mixer) is Window and not mixer.sinks
        if not is_dense and not is_plain_window:
            yield f"their attention is dense or a window without sinks, not {_in_words(mixer)}"
    if not config.norm_first:
        yield "they normalise before each residual sum"
    if type(config.layer(0).positions) is Learned:
        yield from _gpt2_unsupported_reasons(config)
    else:
        yield from _llama_like_unsupported_reasons(config)


def _gpt2_unsupported_reasons(config: Model) -> Iterator[str]:
    has_gpt2_block = config.norm == "layer" and config.activation == "gelu" and config.bias is True
    has_plain_heads = config.key_heads == config.heads and config.heads * config.head_width == config.width
    if not has_gpt2_block or not has_plain_heads or any(_window_sizes(config)):
        yield "only GPT-2 has learned positions, and it has LayerNorm, GELU, biases and dense ungrouped attention"


def _llama_like_unsupported_reasons(config: Model) -> Iterator[str]:
    encodings = as_tuple(config.positions)
    rope = encodings[0]
    if type(rope) is not Rope or any(encoding != rope for encoding in encodings):
        yield f"they have learned positions or one RoPE throughout, not {', '.join(map(_in_words, encodings))}"
        return
    if rope.scaling is not None and type(rope.scaling) not in _ROPE_TYPE_OF_CLASS:
        yield f"their RoPE scaling is LinearScaling, YarnScaling or Llama3Scaling, not {_in_words(rope.scaling)}"
    if config.norm != "rms" or config.activation != "swiglu":
        yield "those with RoPE have RMSNorm and SwiGLU"

    window_sizes = set(_window_sizes(config)) - {None}
    has_llama_only_biases = config.bias not in (False, "qkv")
    if len(window_sizes) > 1:
        yield "all their windows have one size"
    if window_sizes and has_llama_only_biases:
        yield "those with windows have no biases, or only Q, K and V's"
    if config.width % config.heads and has_llama_only_biases:
        yield "only Llama has those biases, and its number of heads divides its width"


def _in_words(description: Any) -> str:
    """A token mixer, a position encoding or a scaling, as a message names it."""
    if isinstance(description, functools.partial):
        return _in_words(description.func)
    if isinstance(description, type):
        return description.__name__
    return repr(description) if dataclasses.is_dataclass(description) else type(description).__name__


def _window_sizes(config: Model) -> list[int | None]:
    """The size of each layer's window, or None for a dense layer."""
    patterns = [config.layer(index).attention for index in range(config.layers)]
    return [pattern.size if type(pattern) is Window else None for pattern in patterns]


def _gpt2(config: Model) -> Settings:
    return {
        "model_type": "gpt2",
        "n_layer": config.layers,
        "n_embd": config.width,
        "n_head": config.heads,
        "n_inner": config.hidden_width,
        "n_positions": config.max_length,
        "layer_norm_epsilon": config.norm_epsilon,
        "activation_function": "gelu_new",
    }


def _llama_like(config: Model, base_family: str | None) -> Settings:
    rope: Any = config.layer(0).positions
    return {
        **_family_settings(config, base_family),
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_width,
        "intermediate_size": config.hidden_width,
        "max_position_embeddings": config.max_length,
        "rms_norm_eps": config.norm_epsilon,
        "hidden_act": "silu",
        "rope_theta": float(rope.base),
        "rope_scaling": None if rope.scaling is None else _scaling_settings(rope.scaling),
    }


def _family_settings(config: Model, base_family: str | None) -> Settings:
    """Chooses among the families with RoPE, by the model's biases and windows, and gives that family's own settings."""
    window_sizes = _window_sizes(config)
    window_size = next((size for size in window_sizes if size), None)
    layer_types = [SLIDING_ATTENTION if size else FULL_ATTENTION for size in window_sizes]
    if config.bias == "qkv":
        return {
            "model_type": "qwen2",
            "use_sliding_window": bool(window_size),
            "sliding_window": window_size,
            "layer_types": layer_types,
        }
    if len(set(layer_types)) > 1:
        return {"model_type": "ministral", "sliding_window": window_size, "layer_types": layer_types}
    # A dense model without biases could be either. Llama needs the number of heads to divide the width.
    prefers_mistral = base_family in ("mistral", "ministral") or config.width % config.heads != 0
    if window_size or (prefers_mistral and not config.bias):
        return {"model_type": "mistral", "sliding_window": window_size}
    return {"model_type": "llama", **LLAMA_BIASES[config.bias]}


def _scaling_settings(scaling: Any) -> Settings:
    rope_type = _ROPE_TYPE_OF_CLASS[type(scaling)]
    settings: Settings = {"rope_type": rope_type, "factor": float(scaling.factor)}
    for key, field in SCALINGS[rope_type].fields.items():
        settings[key] = float(getattr(scaling, field))
    if rope_type != "linear":
        settings[ORIGINAL_LENGTH] = scaling.original_length
    if rope_type == "yarn" and scaling.attention_factor is not None:
        settings["attention_factor"] = scaling.attention_factor
    if rope_type == "yarn" and not scaling.truncate:
        settings["truncate"] = False
    return settings
