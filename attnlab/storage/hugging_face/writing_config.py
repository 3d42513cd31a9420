"""From a model's description to a config.json, where transformers has an architecture that computes the same."""

from collections.abc import Iterator
from typing import Any

from attnlab.attention.patterns import Causal, Window
from attnlab.errors import InputError
from attnlab.models.config import Model, as_tuple
from attnlab.models.positions import Learned, Rope
from attnlab.storage.hugging_face.reading_config import BIASES, ORIGINAL_LENGTH, SCALINGS, Settings

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
}


def write_config(config: Model) -> Settings:
    if reason := next(_obstacles(config), None):
        raise InputError(f"transformers has no GPT-2, Llama, Mistral or Qwen2 form of this model: {reason}.")
    settings = _gpt2(config) if isinstance(config.layer(0).positions, Learned) else _llama_like(config)
    shared = {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tie_embeddings, "dtype": "float32"}
    return {"architectures": [_CLASSES[settings["model_type"]]], **settings, **shared}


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
    if config.width % config.heads:
        yield "their number of heads divides their width"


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


def _llama_like(config: Model) -> Settings:
    family: Settings
    windows = _windows(config)
    size = max(filter(None, windows), default=None)
    kinds = ["sliding_attention" if each else "full_attention" for each in windows]
    if config.bias == "qkv":
        family = {"model_type": "qwen2", "use_sliding_window": bool(size), "sliding_window": size, "layer_types": kinds}
    elif len(set(kinds)) > 1:
        family = {"model_type": "ministral", "sliding_window": size, "layer_types": kinds}
    elif size:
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
    numbers = {key: float(getattr(scaling, ours)) for key, ours in {"factor": "factor", **names}.items()}
    return {"rope_type": kind, **numbers, **({ORIGINAL_LENGTH: scaling.original_length} if names else {})}
