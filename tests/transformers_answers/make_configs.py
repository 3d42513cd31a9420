"""Writes configs.json: seeded changes to the random models' configs, and what transformers computes under each.

python tests/transformers_answers/make_configs.py         in an environment with torch and transformers, after make.py
"""

import json
import random
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).parent
# Settings that other families, or a model's own code, act on. Each is tried on every family that ignores it.
STRAY = {
    "alibi": True,
    "auto_map": {"AutoModelForCausalLM": "theirs.Model"},
    "rope_interleaved": True,
    "use_mrope": False,
    "use_qk_norm": True,
    "clip_qkv": 0.01,
    "attn_logit_softcapping": 0.1,
    "query_pre_attn_scalar": 3,
    "pretraining_tp": 2,
    "reorder_and_upcast_attn": True,
    "pruned_heads": {},
    "is_causal": True,
    "quantization_config": None,
    "hidden_act": "gelu",
    "activation_function": "relu",
    "scale_attn_weights": False,
    "attention_bias": True,
    "mlp_bias": True,
    "sliding_window": 4096,
    "layer_types": ["full_attention"] * 2,
    "use_sliding_window": False,
    "partial_rotary_factor": 0.5,
}
ROPE_OPTIONS = {
    "original_max_position_embeddings": [32, 128],
    "rope_theta": [100.0, 50000],
    "beta_fast": [32, 4.0, None],
    "beta_slow": [1, 0.5],
    "attention_factor": [None, 1.0, 1.7],
    "mscale": [1.0, 0.707],
    "mscale_all_dim": [0, 1.0],
    "truncate": [True, False],
    "finetuned": [True],
    "partial_rotary_factor": [1.0],
}
IDS = torch.randint(24, (1, 40), generator=torch.Generator().manual_seed(0))


def load(family, changes):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(HERE / family, Path(scratch, family))
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)


def ignored_by(family):
    plain = load(family, {})(IDS).logits
    for name, value in STRAY.items():
        try:
            model, report = load(family, {name: value}), None
            same = torch.allclose(model(IDS).logits, plain, atol=1e-5)
        except (RuntimeError, TypeError, ValueError, KeyError) as error:
            same, report = False, error
        # A bias that the file lacks starts at zero, which leaves the logits as they are.
        if same and not (family == "llama" and name == "mlp_bias"):
            yield name
        else:
            print(family, "does not ignore", name, report or "")


def random_rope(rng):
    kind = rng.choice(["default", "linear", "llama3", "yarn", "yarn", "yarn"])
    rope = {name: rng.choice(values) for name, values in ROPE_OPTIONS.items() if rng.random() < 0.4}
    rope |= dict.fromkeys(rng.choice([["type"], ["rope_type"], ["type", "rope_type"]]), kind)
    rope["factor"] = rng.choice([1, 2.5, 8, *[None] * (kind == "yarn")])
    if kind == "llama3":
        rope |= {"low_freq_factor": 1, "high_freq_factor": rng.choice([4, 16.0])}
    outside = {"rope_theta": 777.0} if rng.random() < 0.5 else {}
    return {"rope_parameters": None, rng.choice(["rope_scaling", "rope_parameters"]): rope, **outside}


torch.set_grad_enabled(False)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
ignored = {
    family: {name: STRAY[name] for name in ignored_by(family)} for family in ("gpt2", "llama", "mistral", "qwen2")
}
rng, ropes = random.Random(0), []
for _ in range(60):
    family, changes = rng.choice(["llama", "mistral", "qwen2"]), random_rope(rng)
    rotary = load(family, changes).model.rotary_emb
    found = {"frequencies": rotary.inv_freq.tolist(), "gain": rotary.attention_scaling}
    ropes.append(json.dumps({"family": family, "changes": changes, **found}))
lines = ",\n".join(ropes)
(HERE / "configs.json").write_text(f'{{"ignored": {json.dumps(ignored)},\n"ropes": [\n{lines}\n]}}\n')
