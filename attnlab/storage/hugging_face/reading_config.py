"""Converts a config.json of transformers into a `Model`.

A setting is refused if it changes what transformers computes for that family, and attnlab does not implement it.
"""

import dataclasses
from typing import Any, NamedTuple

from attnlab.attention.patterns import Causal, Pattern, Window
from attnlab.checking import conform
from attnlab.data.tokenizer_files import Settings
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.positions import Learned, LinearScaling, Llama3Scaling, Rope, RopeScaling, YarnScaling, yarn_gain

ORIGINAL_LENGTH = "original_max_position_embeddings"
# The entries of `layer_types`.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"

# The value that transformers gives a setting which a config lacks, for each family (a `model_type`) that attnlab reads.
_LLAMA_LIKE_DEFAULTS = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6}
_DEFAULTS: dict[str, Settings] = {
    "gpt2": {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    "llama": {
        **_LLAMA_LIKE_DEFAULTS,
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
    },
    "mistral": {
        **_LLAMA_LIKE_DEFAULTS,
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {
        **_LLAMA_LIKE_DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
}
_DEFAULTS["ministral"] = _DEFAULTS["mistral"]  # Ministral is a Mistral that mixes window and dense layers.

# attnlab implements only these values of these settings. A setting may also be missing or null.
_IMPLEMENTED: dict[str, tuple] = {
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "quantization_config": ({},),
    "per_layer_config": ({},),
}
_IMPLEMENTED_FOR_GPT2: dict[str, tuple] = {
    **_IMPLEMENTED,
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_IMPLEMENTED_FOR_LLAMA_LIKE: dict[str, tuple] = {**_IMPLEMENTED, "hidden_act": ("silu", "swish")}

# transformers ignores these settings in these families. If one is set, the model was probably trained with other code.
_CUSTOM_CODE_SETTINGS = (
    "auto_map",
    "alibi",
    "rope_interleaved",
    "use_mrope",
    "use_qk_norm",
    "clip_qkv",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "dual_chunk_attention_config",
)
_TOP_LEVEL_ROPE_SETTINGS = ("rope_theta", "partial_rotary_factor")  # Older configs have these beside `rope_scaling`.


class ScalingFormat(NamedTuple):
    """How one of our RoPE scalings is written in a config."""

    scaling_class: type[RopeScaling]
    fields: dict[str, str]  # Our name for each setting of the ramp, by its name in transformers.


# The keys are the values of `rope_type`.
SCALINGS = {
    "linear": ScalingFormat(LinearScaling, {}),
    "yarn": ScalingFormat(YarnScaling, {"beta_slow": "slow_turns", "beta_fast": "fast_turns"}),
    "llama3": ScalingFormat(Llama3Scaling, {"low_freq_factor": "slow_turns", "high_freq_factor": "fast_turns"}),
}
# Llama's settings for each value of `Model.bias` that it can express.
LLAMA_BIASES: dict[Any, Settings] = {
    False: {"attention_bias": False, "mlp_bias": False},
    True: {"attention_bias": True, "mlp_bias": True},
    "attention": {"attention_bias": True, "mlp_bias": False},
    "mlp": {"attention_bias": False, "mlp_bias": True},
}


def read_config(settings: Settings) -> Model:
    """The model that a config.json with these contents describes."""
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise InputError(f"model_type is {family!r}, and attnlab reads {', '.join(_DEFAULTS)}.")
    settings = _DEFAULTS[family] | settings
    implemented = _IMPLEMENTED_FOR_GPT2 if family == "gpt2" else _IMPLEMENTED_FOR_LLAMA_LIKE
    for name, values in implemented.items():
        if settings.get(name) is not None and settings[name] not in values:
            raise _unimplemented(name, settings[name])
    model = _gpt2(settings) if family == "gpt2" else _llama_like(settings)
    if model.attention is None and family != "qwen2":
        _require_whole_cache(settings, model.max_length)
    return model


def ignored_settings(settings: Settings) -> list[str]:
    """The settings of a config that only the model's own code would act on."""
    return [name for name in _CUSTOM_CODE_SETTINGS if settings.get(name)]


def _require_whole_cache(settings: Settings, max_length: int) -> None:
    """Refuses a dense model whose KV cache transformers would cut short, and so generate from other logits."""
    if set(settings.get("layer_types") or ()) == {FULL_ATTENTION}:
        return
    for name in ("sliding_window", "attention_chunk_size"):
        size = _field(settings, name, int | None)
        if size is not None and size < max_length:
            raise _unimplemented(name, size)


def _gpt2(settings: Settings) -> Model:
    def size(name: str, synonym: str) -> int:
        """GPT-2's sizes may also go by Llama's names, which then win."""
        return _field(settings, synonym if synonym in settings else name, int)

    return Model(
        positions=Learned(),
        layers=size("n_layer", "num_hidden_layers"),
        width=size("n_embd", "hidden_size"),
        heads=size("n_head", "num_attention_heads"),
        mlp_width=_field(settings, "n_inner", int | None),
        vocab_size=_field(settings, "vocab_size", int),
        max_length=size("n_positions", "max_position_embeddings"),
        norm="layer",
        norm_epsilon=_field(settings, "layer_norm_epsilon", float),
        activation="gelu",
        bias=True,
        tie_embeddings=_field(settings, "tie_word_embeddings", bool),
    )


def _llama_like(settings: Settings) -> Model:
    return Model(
        attention=_attention(settings),
        positions=_rope(settings),
        layers=_field(settings, "num_hidden_layers", int),
        width=_field(settings, "hidden_size", int),
        heads=_field(settings, "num_attention_heads", int),
        kv_heads=_field(settings, "num_key_value_heads", int | None),
        head_dim=_field(settings, "head_dim", int | None),
        mlp_width=_field(settings, "intermediate_size", int),
        vocab_size=_field(settings, "vocab_size", int),
        max_length=_field(settings, "max_position_embeddings", int),
        norm_epsilon=_field(settings, "rms_norm_eps", float),
        bias=_bias(settings),
        tie_embeddings=bool(_field(settings, "tie_word_embeddings", bool | None)),
    )


def _bias(settings: Settings) -> Any:
    """`Model.bias`. Only Llama has settings for it: Qwen2 always has biases on Q, K and V, and Mistral has none."""
    family = settings["model_type"]
    if family == "qwen2":
        return "qkv"
    if family != "llama":
        return False
    given = {name: bool(settings.get(name)) for name in ("attention_bias", "mlp_bias")}
    return next(bias for bias, llama_settings in LLAMA_BIASES.items() if llama_settings == given)


def _attention(settings: Settings) -> Pattern | tuple[Pattern, ...] | None:
    """`Model.attention`: None if all layers are dense, a window if all have it, or else each layer's pattern."""
    family = settings["model_type"]
    if family == "llama":
        return None
    layers = _field(settings, "num_hidden_layers", int)
    window_size = _field(settings, "sliding_window", int | None)
    layer_types = _field(settings, "layer_types", list[str] | None)
    if family == "qwen2" and not settings.get("use_sliding_window"):
        window_size = None

    if layer_types is None:
        if window_size is None:
            dense_layers = layers
        elif family == "qwen2":
            dense_layers = _field(settings, "max_window_layers", int)  # Despite its name, it counts the dense layers.
        else:
            dense_layers = 0
        layer_types = [FULL_ATTENTION if layer < dense_layers else SLIDING_ATTENTION for layer in range(layers)]

    patterns: dict[str, Pattern] = {FULL_ATTENTION: Causal()}
    if window_size is not None:
        patterns[SLIDING_ATTENTION] = Window(window_size)
    if len(layer_types) != layers or not set(layer_types) <= set(patterns):
        raise _unimplemented("layer_types", layer_types)
    if SLIDING_ATTENTION not in layer_types:
        return None
    if FULL_ATTENTION not in layer_types:
        return patterns[SLIDING_ATTENTION]
    return tuple(patterns[layer_type] for layer_type in layer_types)


def _rope(settings: Settings) -> Rope:
    # Older configs call this section `rope_scaling`, and newer ones `rope_parameters`.
    section = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    in_section = _field(settings, section, dict | None) or {}
    in_section = {key: value for key, value in in_section.items() if value is not None}
    if any(isinstance(value, dict) for value in in_section.values()):  # Each type of layer has its own RoPE.
        raise _unimplemented(section, in_section)
    top_level = {key: settings[key] for key in _TOP_LEVEL_ROPE_SETTINGS if key in settings}
    rope = {"rope_theta": 10_000.0} | top_level | in_section

    base = conform(rope["rope_theta"], float, "rope_theta")
    rope_type = conform(rope.get("rope_type", rope.get("type", "default")), str, f"{section}.rope_type")
    if rope_type == "default":
        return Rope(base)
    if rope_type not in SCALINGS:
        raise _unimplemented(f"{section}.rope_type", rope_type)
    if rope.get("partial_rotary_factor") not in (None, 1):  # transformers ignores it unless there is a scaling.
        raise _unimplemented("partial_rotary_factor", rope["partial_rotary_factor"])
    return Rope(base, _scaling(rope_type, rope, section, settings))


def _scaling(rope_type: str, rope: Settings, section: str, settings: Settings) -> RopeScaling:
    """The scaling of that type. `rope` has RoPE's settings, which an error calls `section`, and `settings` has all."""
    scaling_class, fields = SCALINGS[rope_type]
    arguments = {ours: conform(rope[key], float, f"{section}.{key}") for key, ours in fields.items() if key in rope}
    max_length = _field(settings, "max_position_embeddings", int)
    if rope_type != "linear":
        original_length = settings.get(ORIGINAL_LENGTH, rope.get(ORIGINAL_LENGTH, max_length))
        arguments["original_length"] = conform(original_length, int, ORIGINAL_LENGTH)
    factor = rope.get("factor")
    if factor is None and rope_type == "yarn":
        factor = max_length / max(arguments["original_length"], 1)
    scaling = scaling_class(conform(factor, float, f"{section}.factor"), **arguments)
    return _with_yarn_options(scaling, rope) if isinstance(scaling, YarnScaling) else scaling


def _with_yarn_options(scaling: YarnScaling, rope: Settings) -> YarnScaling:
    gain = rope.get("attention_factor")
    if gain is None and rope.get("mscale") and rope.get("mscale_all_dim"):  # DeepSeek gives the factor as this ratio.
        gain = yarn_gain(scaling.factor, _field(rope, "mscale", float))
        gain /= yarn_gain(scaling.factor, _field(rope, "mscale_all_dim", float))
    return dataclasses.replace(scaling, attention_factor=gain, truncate=rope.get("truncate", True))


def _field(settings: Settings, name: str, annotation: Any) -> Any:
    """One setting, checked against a type. A missing one is None."""
    return conform(settings.get(name), annotation, name)


def _unimplemented(name: str, value: Any) -> InputError:
    return InputError(f"{name} is {str(value)[:80]}, which changes the result, and attnlab does not implement it.")
