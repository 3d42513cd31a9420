"""Models of ours whose exports transformers has been asked to run. As a script, it writes them under a folder."""

import sys
from pathlib import Path

from small_models import randomised, small

import attnlab
from attnlab import Causal, Rope, Window
from attnlab.data.tokenizers import ByteTokenizer

SETTINGS = {
    "gpt2": {"positions": attnlab.Learned(), "norm": "layer", "activation": "gelu", "bias": True, "mlp_width": 24},
    "llama": {
        "positions": Rope(500, attnlab.YarnScaling(4, 16)),
        "bias": "mlp",
        "lora": attnlab.Lora(2),
        "kv_heads": 1,
    },
    "mistral": {"attention": Window(7), "tie_embeddings": False, "positions": Rope(scaling=attnlab.LinearScaling(2))},
    "ministral": {"attention": (Causal(), Window(7))},
    "qwen2": {
        "attention": (Window(7), Causal()),
        "bias": "qkv",
        "positions": Rope(scaling=attnlab.Llama3Scaling(4, 32)),
    },
}


def model(family):
    return randomised(small(vocab_size=257, max_length=64, **SETTINGS[family]))


if __name__ == "__main__":
    for family in SETTINGS:
        attnlab.export(model(family), ByteTokenizer(), Path(sys.argv[1], family))
