"""From a model's description to a config.json, where transformers has an architecture that computes the same."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from attnlab.attention.patterns import Causal, Window
from attnlab.data.tokenizer_files import Settings
from attnlab.errors import InputError
from attnlab.models.config import Model, as_tuple
from attnlab.models.positions import Learned, Llama3Scaling, Rope, YarnScaling
from attnlab.storage.hugging_face.reading_config import BIASES, ORIGINAL_LENGTH, SCALINGS, read_config

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
}
# These describe the files of the base, and not those that an export writes.
_OF_THE_BASES_FILES = ("auto_map", "torch_dtype", "tokenizer_class", "transformers_weights", "_name_or_path")
# Other names for settings that we write, and settings that we write only for some models.
_SUPERSEDED = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
    *("rope_parameters", "partial_rotary_factor", ORIGINAL_LENGTH),
    *("sliding_window", "use_sliding_window", "layer_types", "attention_chunk_size"),
)


def write_config(config: Model, base_family: str | None = None) -> Settings:
    """Where two families compute the same, as a dense Mistral and a Llama do, it keeps that of the base."""
    if reason := next(_obstacles(config), None):
        raise InputError(f"transformers has no GPT-2, Llama, Mistral or Qwen2 form of this model: {reason}.")
    settings = _gpt2(config) if isinstance(config.layer(0).positions, Learned) else _llama_like(config, base_family)
    shared = {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tie_embeddings, "dtype": "float32"}
    return {"architectures": [_CLASSES[settings["model_type"]]], **settings, **shared}


def find_base(config: Model, settings: Settings) -> Model | None:
    """The model of a config.json, if `config` has its sizes, as it does when it was loaded or tuned from it."""
    try:
        base = read_config(settings)
    except InputError:
        return None
    sizes = ("layers", "width", "heads", "key_heads", "hidden_width", "vocab_size", "activation")
    return base if all(getattr(base, name) == getattr(config, name) for name in sizes) else None


def write_config_over(config: Model, base: Model, settings: Settings) -> Settings:
    """The base's config.json, which is `settings`, with whatever `config` changes in the model."""
    kept = {name: value for name, value in settings.items() if name not in _OF_THE_BASES_FILES}
    written = write_config(config, settings["model_type"])
    if written == write_config(base, settings["model_type"]):
        return kept | {"architectures": [_CLASSES[settings["model_type"]]], "dtype": written["dtype"]}
    return {name: value for name, value in kept.items() if name not in _SUPERSEDED} | written


def with_full_length(config: Model, base: Model | None, trained_length: int) -> Model:
    """With a `max_length` that covers the context of its training, and the one that a new RoPE scaling is for."""
    rope = config.layer(0).positions
    if not isinstance(rope, Rope):
        return config
    length = max(config.max_length, trained_length)
    is_new = base is None or rope.scaling != getattr(base.positions, "scaling", None)
    if is_new and isinstance(rope.scaling, YarnScaling | Llama3Scaling):
        length = max(length, round(rope.scaling.factor * rope.scaling.original_length))
    return dataclasses.replace(config, max_length=length)


def _windows(config: Model) -> list[int | None]:
    return [getattr(config.layer(index).attention, "size", None) for index in range(config.layers)]


def _obstacles(config: Model) -> Iterator[str]:
    if config.shape != "decoder":
        yield f"they are decoders, and this is an {config.shape}"
    for each in as_tuple(config.attention):
        if not (each is None or type(each) is Causal or (type(each) is Window and not each.sinks)):
            yield f"their attention is dense or a window without sinks, not {each}"
    if not config.norm_first:
        yield "they normalise before each residual sum"
    positions, sizes = set(as_tuple(config.positions)), set(_windows(config)) - {None}
    if positions == {Learned()}:
        heads = config.key_heads == config.heads and config.heads * config.head_width == config.width
        if (config.norm, config.activation, config.bias) != ("layer", "gelu", True) or sizes or not heads:
            yield "only GPT-2 has learned positions, and it has LayerNorm, GELU, biases and dense ungrouped attention"
        return
    if len(positions) > 1 or not isinstance(config.layer(0).positions, Rope):
        yield f"they have learned positions or one RoPE throughout, not {config.positions}"
    if (config.norm, config.activation) != ("rms", "swiglu"):
        yield "those with RoPE have RMSNorm and SwiGLU"
    if len(sizes) > 1:
        yield "all their windows have one size"
    if sizes and config.bias not in (False, "qkv"):
        yield "those with windows have no biases, or only Q, K and V's"
    if config.width % config.heads and config.bias not in (False, "qkv"):
        yield "only Llama has those biases, and its number of heads divides its width"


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
    family: Settings
    windows = _windows(config)
    size = max(filter(None, windows), default=None)
    kinds = ["sliding_attention" if each else "full_attention" for each in windows]
    if config.bias == "qkv":
        family = {"model_type": "qwen2", "use_sliding_window": bool(size), "sliding_window": size, "layer_types": kinds}
    elif len(set(kinds)) > 1:
        family = {"model_type": "ministral", "sliding_window": size, "layer_types": kinds}
    elif size or (not config.bias and (base_family in ("mistral", "ministral") or config.width % config.heads)):
        family = {"model_type": "mistral", "sliding_window": size}
    else:
        family = {"model_type": "llama", "attention_bias": BIASES[config.bias][0], "mlp_bias": BIASES[config.bias][1]}
    rope: Any = config.layer(0).positions
    return {
        **family,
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
        "rope_scaling": rope.scaling and _scaling(rope.scaling),
    }


def _scaling(scaling: Any) -> Settings:
    [(kind, names)] = [(kind, names) for kind, (ours, names) in SCALINGS.items() if type(scaling) is ours]
    settings = {key: float(getattr(scaling, ours)) for key, ours in {"factor": "factor", **names}.items()}
    if kind != "linear":
        settings[ORIGINAL_LENGTH] = scaling.original_length
    if kind == "yarn" and scaling.attention_factor is not None:
        settings["attention_factor"] = scaling.attention_factor
    if kind == "yarn" and not scaling.truncate:
        settings["truncate"] = False
    return {"rope_type": kind, **settings}
