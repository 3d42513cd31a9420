"""Writes the files beside it: small random models, and what transformers makes of them, of two real ones, and of ours.

python tests/exported.py exports/                          in attnlab's environment
python tests/transformers_answers/make.py exports/         in one with torch and transformers

make_configs.py and make_tokenizers.py write the other answers.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
# Plain prose. On a text that repeats itself, transformers' own attention kernels differ by over 1e-3 for GPT-2.
TEXT = (
    "The lighthouse stood on a spur of black rock, two miles from the nearest village. Its keeper rose before dawn, "
    "climbed a hundred and twelve steps, and put out the lamp. Then he wiped the salt from the glass, wound the "
    "clockwork, and wrote down the state of the sea. In winter the supply boat often failed to come, so he kept hens "
    "in the cellar and grew onions against the south wall. His daughter sent books from the city, mostly about "
    "astronomy, which he read twice and returned with questions in the margins. One evening in March a fog came in so "
    "quickly that the horn had not yet been started when he heard a bell, very close, where no ship should have been. "
    "He ran down to the landing with a lantern and a coil of rope. A small trawler lay tilted on the reef, her engine "
    "dead, and three men were shouting in a language that he did not know. It took until midnight to bring them "
    "ashore. They slept by the stove, ate everything he had, and mended his roof while they waited for a tug. Years "
    "later, when the light was made automatic and he had moved inland, a parcel still arrived each spring with a "
    "foreign stamp on it. It always held the same things: smoked fish, a bag of coffee, and a photograph of a boat."
)
PROMPT = "The lighthouse keeper opened the door and"
SIZES = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "eos_token_id": None}
LLAMA_LIKE = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
RANDOM = {
    "gpt2": transformers.GPT2Config(**SIZES, n_positions=320, n_inner=20, bos_token_id=0, tie_word_embeddings=False),
    "llama": transformers.LlamaConfig(
        **LLAMA_LIKE,
        attention_bias=True,
        rope_parameters=SCALED | {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 8.0},
    ),
    "mistral": transformers.MistralConfig(**LLAMA_LIKE, sliding_window=9, rms_norm_eps=1e-2),
    "qwen2": transformers.Qwen2Config(
        **LLAMA_LIKE,
        use_sliding_window=True,
        sliding_window=9,
        max_window_layers=1,
        tie_word_embeddings=True,
        rope_parameters=SCALED | {"rope_type": "yarn", "beta_fast": 8.0},
    ),
}


def load(name):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    assert not report["missing_keys"], report
    return model.eval()


def answers(model, ids, prompt, kept):
    """The `kept` highest logits at each position, each head's mean entropy, and a greedy continuation."""
    output = model(torch.tensor([ids]), output_attentions=True)
    logits, columns = output.logits[0].topk(kept)
    entropy = torch.stack([torch.special.entr(each[0]).sum(-1).mean(-1) for each in output.attentions]) / np.log(2)
    prompt = torch.tensor([prompt])
    greedy = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24, do_sample=False)
    found = {"logits": logits, "columns": columns.int(), "entropy": entropy, "greedy": greedy[0, prompt.shape[1] :]}
    return {"ids": ids, "prompt": prompt[0], **found}


torch.set_grad_enabled(False)
for family, config in RANDOM.items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weights in model.parameters():
        weights.normal_(0, 0.4)
    shutil.rmtree(HERE / family, ignore_errors=True)
    stored_as = {"llama": torch.bfloat16, "mistral": torch.float16}.get(family, torch.float32)
    model.to(stored_as).save_pretrained(HERE / family, max_shard_size="7KB" if family == "llama" else "1GB")
    ids = torch.randint(24, (300,)).tolist()
    np.savez_compressed(HERE / f"{family}.npz", **answers(load(HERE / family), ids, ids[:13], 4))

for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    found = answers(load(name), tokenizer.encode(TEXT), tokenizer.encode(PROMPT), 8)
    texts = {"text": TEXT, "prompt_text": PROMPT, "greedy_text": tokenizer.decode(found["greedy"])}
    np.savez_compressed(HERE / f"{name.partition('/')[2]}-hub.npz", **found, **texts)

for folder in Path(sys.argv[1]).iterdir():
    text = "Ça va? <|x|> 1 2 3, a b c, and so on to 日本."
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(text)
    files = {"config": json.dumps(json.loads((folder / "config.json").read_text()), sort_keys=True)}
    header = (folder / "model.safetensors").read_bytes()
    files["tensors"] = hashlib.sha256(header[: 8 + int.from_bytes(header[:8], "little")]).hexdigest()
    found = answers(load(folder), ids, ids[:5], 4)
    np.savez_compressed(
        HERE / f"exported-{folder.name}.npz", **found, **files, text=text, decoded=tokenizer.decode(ids[1:])
    )
