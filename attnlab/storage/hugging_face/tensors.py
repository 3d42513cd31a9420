"""Maps the tensors of a transformers model to attnlab's weights. Loading and exporting both use this one mapping."""

from typing import NamedTuple

from attnlab.models.config import Model
from attnlab.models.weights import WeightPath, by_path, weight_shapes

LM_HEAD = "lm_head.weight"  # This is the one name that does not begin with the family's prefix.
EMBEDDING_PATH = ("vocabulary", "embedding")


class Tensor(NamedTuple):
    """Which of our weights one of transformers' tensors holds."""

    paths: list[WeightPath]  # Several weights lie side by side along the last axis, as GPT-2's Q, K and V do.
    transposed: bool


class _Names(NamedTuple):
    """What a family calls its modules."""

    embedding: str
    blocks: str
    final_norm: str
    in_block: dict[WeightPath, str]  # The name of each module of a block, by its path in our block.


_GPT2 = _Names(
    embedding="wte",
    blocks="h",
    final_norm="ln_f",
    in_block={
        ("norms", 0): "ln_1",
        ("norms", 1): "ln_2",
        ("attention", "query"): "attn.c_attn",
        ("attention", "key"): "attn.c_attn",
        ("attention", "value"): "attn.c_attn",
        ("attention", "output"): "attn.c_proj",
        ("mlp", "up"): "mlp.c_fc",
        ("mlp", "down"): "mlp.c_proj",
    },
)
_LLAMA = _Names(  # Mistral and Qwen2 use these too.
    embedding="embed_tokens",
    blocks="layers",
    final_norm="norm",
    in_block={
        ("norms", 0): "input_layernorm",
        ("norms", 1): "post_attention_layernorm",
        ("attention", "query"): "self_attn.q_proj",
        ("attention", "key"): "self_attn.k_proj",
        ("attention", "value"): "self_attn.v_proj",
        ("attention", "output"): "self_attn.o_proj",
        ("mlp", "gate"): "mlp.gate_proj",
        ("mlp", "up"): "mlp.up_proj",
        ("mlp", "down"): "mlp.down_proj",
    },
)
_PYTORCH_NAME_OF_PARAMETER = {"kernel": "weight", "scale": "weight", "bias": "bias"}


def prefix(family: str) -> str:
    """What the names of this family's tensors begin with. `family` is a config's `model_type`."""
    return "transformer." if family == "gpt2" else "model."


def tensors_of(config: Model, family: str) -> dict[str, Tensor]:
    """The tensors that this model has in transformers, by their names without the family's prefix."""
    is_gpt2 = family == "gpt2"
    existing_paths = by_path(weight_shapes(config))
    tensors: dict[str, Tensor] = {}
    for path, name in _possible_names(_GPT2 if is_gpt2 else _LLAMA, config.layers).items():
        if path not in existing_paths:
            continue
        # GPT-2 stores a matrix as [in, out], as Flax does. The other families store it as [out, in].
        transposed = path[-1] == "kernel" and not is_gpt2
        tensors.setdefault(name, Tensor([], transposed)).paths.append(path)
    return tensors


def _possible_names(family: _Names, layers: int) -> dict[WeightPath, str]:
    """The tensor's name for every weight that a model of this family may have."""
    modules: dict[WeightPath, str] = {("stack", "final_norm"): family.final_norm}
    for layer in range(layers):
        for path_in_block, name in family.in_block.items():
            modules["stack", "blocks", layer, *path_in_block] = f"{family.blocks}.{layer}.{name}"

    names: dict[WeightPath, str] = {
        EMBEDDING_PATH: f"{family.embedding}.weight",
        ("vocabulary", "unembedding"): LM_HEAD,
        ("add_positions", "table"): "wpe.weight",
    }
    for module_path, module_name in modules.items():
        for flax_name, pytorch_name in _PYTORCH_NAME_OF_PARAMETER.items():
            names[*module_path, flax_name] = f"{module_name}.{pytorch_name}"
    return names
