"""From a config.json to a model's description.

A setting is refused if it changes what transformers computes for that family, and attnlab does not implement it.
"""

import dataclasses
from typing import Any

from attnlab.attention.patterns import Causal, Window
from attnlab.checking import conform
from attnlab.data.tokenizer_files import Settings
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.positions import Learned, LinearScaling, Llama3Scaling, Rope, YarnScaling, yarn_gain

_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6}
# What transformers takes a missing field to be.
_DEFAULTS: dict[str, Settings] = {
    "gpt2": {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
    | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    "llama": _SIZES | {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": _SIZES
    | {"vocab_size": 32000, "intermediate_size": 14336, "max_position_embeddings": 131072}
    | {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _SIZES
    | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
    | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
}
_DEFAULTS["ministral"] = _DEFAULTS["mistral"]  # a Mistral whose layers differ
# The values that are implemented, beside null.
_ONLY: dict[str, tuple] = {
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "quantization_config": ({},),
    "per_layer_config": ({},),
}
_ONLY_IN_GPT2: dict[str, tuple] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_ONLY_IN_LLAMAS: dict[str, tuple] = {"hidden_act": ("silu", "swish")}
# transformers ignores these in our families. When one is set, the model was probably trained with other code.
_OF_OTHER_CODE = (
    *("auto_map", "alibi", "rope_interleaved", "use_mrope", "use_qk_norm", "clip_qkv", "query_pre_attn_scalar"),
    *("attn_logit_softcapping", "final_logit_softcapping", "dual_chunk_attention_config"),
)
# Ours, by their names in transformers.
SCALINGS: dict[str, tuple[type, dict[str, str]]] = {
    "linear": (LinearScaling, {}),
    "yarn": (
        YarnScaling,
        {"beta_slow": "slow_turns", "beta_fast": "fast_turns"},
    ),
    "llama3": (Llama3Scaling, {"low_freq_factor": "slow_turns", "high_freq_factor": "fast_turns"}),
}
ORIGINAL_LENGTH = "original_max_position_embeddings"
_ALSO_OUTSIDE_ROPE = ("rope_theta", "partial_rotary_factor")  # older configs have these beside rope_scaling
BIASES: dict[Any, tuple[bool, bool]] = {  # Llama's attention_bias and mlp_bias
    False: (False, False),
    True: (True, True),
    "attention": (True, False),
    "mlp": (False, True),
}


def read_config(settings: Settings) -> Model:
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise InputError(f"model_type is {family!r}, and attnlab reads {', '.join(_DEFAULTS)}.")
    settings = _DEFAULTS[family] | settings
    for name, values in (_ONLY | (_ONLY_IN_GPT2 if family == "gpt2" else _ONLY_IN_LLAMAS)).items():
        if settings.get(name) is not None and settings[name] not in values:
            raise _unimplemented(name, settings[name])
    model = _gpt2(settings) if family == "gpt2" else _llama_like(settings)
    if model.attention is None and family != "qwen2":
        _require_whole_cache(settings, model.max_length)
    return model


def ignored_settings(settings: Settings) -> list[str]:
    return [name for name in _OF_OTHER_CODE if settings.get(name)]


def _require_whole_cache(settings: Settings, max_length: int) -> None:
    """transformers cuts a dense model's cache to these sizes, so it generates from other logits than it scores."""
    if set(settings.get("layer_types") or ()) == {"full_attention"}:
        return
    for name in ("sliding_window", "attention_chunk_size"):
        if (size := _field(settings, name, int | None)) is not None and size < max_length:
            raise _unimplemented(name, size)


def _gpt2(settings: Settings) -> Model:
    def size(name: str, synonym: str) -> int:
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
    """Only Llama has settings for biases. Qwen2 always has those of Q, K and V, and Mistral has none."""
    if settings["model_type"] != "llama":
        return "qkv" if settings["model_type"] == "qwen2" else False
    biased = bool(settings.get("attention_bias")), bool(settings.get("mlp_bias"))
    return next(name for name, each in BIASES.items() if each == biased)


def _attention(settings: Settings) -> Any:
    family = settings["model_type"]
    if family == "llama":
        return None
    layers = _field(settings, "num_hidden_layers", int)
    size = _field(settings, "sliding_window", int | None)
    kinds = _field(settings, "layer_types", list[str] | None)
    if family == "qwen2" and not settings.get("use_sliding_window"):
        size = None
    if kinds is None:
        dense = layers if size is None else _field(settings, "max_window_layers", int) if family == "qwen2" else 0
        kinds = ["full_attention" if index < dense else "sliding_attention" for index in range(layers)]
    patterns = {"full_attention": Causal(), **({} if size is None else {"sliding_attention": Window(size)})}
    if len(kinds) != layers or not set(kinds) <= set(patterns):
        raise _unimplemented("layer_types", kinds)
    each = tuple(patterns[kind] for kind in kinds)
    return each if len(set(each)) > 1 else each[0] if "sliding_attention" in kinds else None


def _rope(settings: Settings) -> Rope:
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = {key: each for key, each in (_field(settings, name, dict | None) or {}).items() if each is not None}
    if any(isinstance(each, dict) for each in rope.values()):  # one RoPE for each kind of layer
        raise _unimplemented(name, rope)
    rope = {"rope_theta": 10_000.0} | {key: settings[key] for key in _ALSO_OUTSIDE_ROPE if key in settings} | rope
    base = conform(rope["rope_theta"], float, "rope_theta")
    kind = conform(rope.get("rope_type", rope.get("type", "default")), str, f"{name}.rope_type")
    if kind == "default":
        return Rope(base)
    if kind not in SCALINGS:
        raise _unimplemented(f"{name}.rope_type", kind)
    if rope.get("partial_rotary_factor") not in (None, 1):  # transformers ignores it without a scaling
        raise _unimplemented("partial_rotary_factor", rope["partial_rotary_factor"])
    make, names = SCALINGS[kind]
    values = {ours: conform(rope[key], float, f"{name}.{key}") for key, ours in names.items() if key in rope}
    length = _field(settings, "max_position_embeddings", int)
    if kind != "linear":
        original = settings.get(ORIGINAL_LENGTH, rope.get(ORIGINAL_LENGTH, length))
        values["original_length"] = conform(original, int, ORIGINAL_LENGTH)
    if kind == "yarn":
        rope.setdefault("factor", length / max(values["original_length"], 1))
    scaling = make(conform(rope.get("factor"), float, f"{name}.factor"), **values)
    return Rope(base, _with_yarn_options(scaling, rope) if kind == "yarn" else scaling)


def _with_yarn_options(scaling: YarnScaling, rope: Settings) -> YarnScaling:
    gain = rope.get("attention_factor")
    if gain is None and rope.get("mscale") and rope.get("mscale_all_dim"):  # DeepSeek's way to give it
        gain = yarn_gain(scaling.factor, _field(rope, "mscale", float))
        gain /= yarn_gain(scaling.factor, _field(rope, "mscale_all_dim", float))
    return dataclasses.replace(scaling, attention_factor=gain, truncate=rope.get("truncate", True))


def _field(settings: Settings, name: str, kind: Any) -> Any:
    return conform(settings.get(name), kind, name)


def _unimplemented(name: str, value: Any) -> InputError:
    return InputError(f"{name} is {str(value)[:80]}, which changes the result, and attnlab does not implement it.")
