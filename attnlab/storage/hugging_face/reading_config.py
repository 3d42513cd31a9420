"""From a config.json to a model's description. What would change the result, and is not implemented, is refused."""

from typing import Any

from attnlab.attention.patterns import Causal, Window
from attnlab.checking import conform
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.positions import Learned, LinearScaling, Llama3Scaling, Rope, YarnScaling

type Settings = dict[str, Any]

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
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
# The values that are implemented, beside null.
_ONLY: dict[str, tuple] = {
    "activation_function": _TANH_GELUS,
    "hidden_act": ("silu", "swish"),
    "scale_attn_weights": (True,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    **dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention", "is_encoder_decoder"), (False,)),
    **dict.fromkeys(("rope_interleaved", "use_mrope", "use_qk_norm", "alibi"), (False,)),
    **dict.fromkeys(("quantization_config", "auto_map", "pruned_heads", "per_layer_config"), ({},)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar", "clip_qkv"), ()),
    **dict.fromkeys(("attention_chunk_size", "dual_chunk_attention_config"), ()),
}
# Ours, by their names in transformers.
SCALINGS: dict[str, tuple[type, dict[str, str]]] = {
    "linear": (LinearScaling, {}),
    "yarn": (YarnScaling, {"beta_slow": "slow_turns", "beta_fast": "fast_turns"}),
    "llama3": (Llama3Scaling, {"low_freq_factor": "slow_turns", "high_freq_factor": "fast_turns"}),
}
ORIGINAL_LENGTH = "original_max_position_embeddings"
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
    for name, values in _ONLY.items():
        if settings.get(name) is not None and settings[name] not in values:
            raise _unimplemented(name, settings[name])
    return _gpt2(settings) if family == "gpt2" else _llama_like(settings)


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
    biased = bool(settings.get("attention_bias")), bool(settings.get("mlp_bias"))
    bias: Any = next(name for name, each in BIASES.items() if each == biased)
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
        bias="qkv" if settings["model_type"] == "qwen2" else bias,
        tie_embeddings=bool(_field(settings, "tie_word_embeddings", bool | None)),
    )


def _attention(settings: Settings) -> Any:
    family, layers = settings["model_type"], _field(settings, "num_hidden_layers", int)
    size, kinds = _field(settings, "sliding_window", int | None), _field(settings, "layer_types", list[str] | None)
    if family == "qwen2" and not settings.get("use_sliding_window"):
        size = None
    if family == "llama" and size is not None:  # transformers' Llama applies it with a cache, and not without one
        raise _unimplemented("sliding_window", size)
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
    base = conform(rope.pop("rope_theta", settings.get("rope_theta", 10_000.0)), float, "rope_theta")
    kind = conform(rope.pop("rope_type", rope.pop("type", "default")), str, f"{name}.rope_type")
    original = rope.pop(ORIGINAL_LENGTH, settings["max_position_embeddings"])
    scaling = None
    if kind != "default":
        if kind not in SCALINGS:
            raise _unimplemented(f"{name}.rope_type", kind)
        make, names = SCALINGS[kind]
        values = {ours: conform(rope.pop(key), float, f"{name}.{key}") for key, ours in names.items() if key in rope}
        if names:
            values["original_length"] = conform(settings.get(ORIGINAL_LENGTH, original), int, ORIGINAL_LENGTH)
        scaling = make(conform(rope.pop("factor", None), float, f"{name}.factor"), **values)
    for key, value in rope.items():
        if (key, value) not in (("partial_rotary_factor", 1), ("truncate", True)):
            raise _unimplemented(f"{name}.{key}", value)
    return Rope(base, scaling)


def _field(settings: Settings, name: str, kind: Any) -> Any:
    return conform(settings.get(name), kind, name)


def _unimplemented(name: str, value: Any) -> InputError:
    return InputError(f"{name} is {str(value)[:80]}, which changes the result, and attnlab does not implement it.")
