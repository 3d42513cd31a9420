"""Long-context attention research on JAX and Flax."""

import importlib
from typing import Any

# Imported on first use, so that the command line starts without JAX.
_MODULES = {
    "attention.attend": ("attend", "attention_weights"),
    "attention.stats": ("Stats",),
    "attention.cache.layers": ("CacheSpec", "new_cache"),
    "attention.documents": ("Queries",),
    "attention.flax_adapter": ("flax_attention_fn",),
    "attention.parts": ("Part", "Memory"),
    "attention.patterns": ("Pattern", "Full", "Causal", "Window", "Strided", "Dilated", "Prefix", "TopK"),
    "kernels.scoring": ("RelativeBias",),
    "models.attention": ("Attention",),
    "models.build": ("build_model",),
    "models.config": ("Model",),
    "models.context": ("Context",),
    "models.lora": ("Lora",),
    "models.mixers.base": ("Mixer", "MixerSpec", "ModelSpec", "Traits", "Aux"),
    "models.mixers.linformer": ("Linformer",),
    "models.mixers.perceiver": ("Perceiver",),
    "models.positions": (
        "PositionEncoding",
        "PositionSpec",
        "RopeScaling",
        "Sinusoidal",
        "Learned",
        "Rope",
        "Alibi",
        "NoPositions",
        "LinearScaling",
        "YarnScaling",
        "Llama3Scaling",
    ),
    "models.stacking": ("stack_layers",),
    "models.transformer": ("Transformer",),
    "data.loading": ("Objective",),
    "data.sources": ("Data",),
    "data.synthetic": ("Passkey", "Recall", "Copy"),
    "storage.runs": ("load",),
    "storage.hugging_face.export": ("export",),
    "generation.text": ("generate", "stream"),
    "training.experiment": ("Experiment", "Training"),
    "training.optimizers": ("Optimizer", "Algorithm", "Schedule"),
    "training.loss_terms": ("LossTerm", "LseTerm", "LossInputs", "EntropyLoss", "ZLoss"),
    "training.callbacks": ("Callback",),
    "training.loop": ("train",),
    "reports.viewer": ("view",),
    "errors": ("InputError",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("attnlab.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'attnlab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"attnlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
