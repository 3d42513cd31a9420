"""Which of our weights each tensor of a transformers model holds."""

from typing import NamedTuple

from attnlab.models.config import Model
from attnlab.models.weights import WeightPath, by_path, weight_shapes

HEAD = "lm_head.weight"  # the one name without the family's prefix


class Tensor(NamedTuple):
    paths: list[WeightPath]  # side by side, along the last axis
    transposed: bool


_GPT2_BLOCK = {
    "norms.0": "ln_1",
    "norms.1": "ln_2",
    **dict.fromkeys(("attention.query", "attention.key", "attention.value"), "attn.c_attn"),
    "attention.output": "attn.c_proj",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_LLAMA_BLOCK = {
    "norms.0": "input_layernorm",
    "norms.1": "post_attention_layernorm",
    **{f"attention.{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")},
    **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def prefix(family: str) -> str:
    return "transformer." if family == "gpt2" else "model."


def tensors_of(config: Model, family: str) -> dict[str, Tensor]:
    """By name, without the prefix. GPT-2 stores matrices as we do, and the others transposed."""
    is_gpt2, ours = family == "gpt2", by_path(weight_shapes(config))
    layers, block, last_norm, table = (
        ("h", _GPT2_BLOCK, "ln_f", "wte") if is_gpt2 else ("layers", _LLAMA_BLOCK, "norm", "embed_tokens")
    )
    names: dict[WeightPath, str] = {
        ("vocabulary", "embedding"): f"{table}.weight",
        ("vocabulary", "unembedding"): HEAD,
        ("add_positions", "table"): "wpe.weight",
    }
    modules: dict[WeightPath, str] = {("stack", "final_norm"): last_norm}
    for index in range(config.layers):
        for part, name in block.items():
            steps = (int(step) if step.isdecimal() else step for step in part.split("."))
            modules["stack", "blocks", index, *steps] = f"{layers}.{index}.{name}"
    for module, name in modules.items():
        names |= {
            (*module, "kernel"): f"{name}.weight",
            (*module, "scale"): f"{name}.weight",
            (*module, "bias"): f"{name}.bias",
        }
    tensors: dict[str, Tensor] = {}
    for path in filter(ours.__contains__, names):
        tensors.setdefault(names[path], Tensor([], path[-1] == "kernel" and not is_gpt2)).paths.append(path)
    return tensors
