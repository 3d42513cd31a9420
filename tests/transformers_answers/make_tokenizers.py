"""Writes bases/ and tokenizers.json: tiny models with every layout of tokenizer, and what transformers makes of each
of them and of attnlab's exports of them.

python tests/transformers_answers/make_tokenizers.py .venv/bin/python     in an environment with torch and transformers
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

HERE = Path(__file__).parent
BASES = HERE / "bases"
PROMPTS = ["the 鬱蒼", " the <tool> end\n"]
CHAT = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
SPECIAL = ["<unk>", "<s>", "</s>", "<|eot|>"]


def backend(kind, template):
    """Byte-level BPE, as GPT-2 and Llama 3 have, or BPE with byte fallback, as Llama 2 has."""
    space = "Ġ" if kind == "byte_level" else "▁"
    merges = [("t", "h"), ("th", "e"), (space, "the")]
    if kind == "byte_level":
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        letters = [*(f"<0x{byte:02X}>" for byte in range(256)), space, *"the"]
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *letters, *map("".join, merges)])}
    made = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=kind != "byte_level"))
    if kind == "byte_level":
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        made.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
        steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
        made.decoder = decoders.Sequence(steps)
    made.add_special_tokens(SPECIAL)
    made.add_tokens(["<tool>"])
    made.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return made


def write_base(name, kind, template, tokens, eos_ids, chat=None, jinja_files=True):
    folder = BASES / name
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend(kind, template), chat_template=chat, model_max_length=64, **tokens
    )
    tokenizer.save_pretrained(folder, save_jinja_files=jinja_files)
    (folder / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")  # on one line
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"bos_token_id": 1, "eos_token_id": eos_ids, "pad_token_id": 0}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=64, **sizes, **ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weights in model.parameters():
        weights.normal_(0, 1)
    model.lm_head.weight[1:4] *= 1.7  # so that the special tokens turn up in a short text
    model.generation_config.update(do_sample=True, temperature=0.6)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def write_bases():
    shutil.rmtree(BASES, ignore_errors=True)
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    several = {"default": CHAT, "tool_use": "tools " + CHAT}
    write_base("several_eos", "byte_level", "<s> $A", named | {"eos_token": "<|eot|>"}, [2, 3], several)
    no_bos = {"bos_token": None, "eos_token": "</s>", "pad_token": "<unk>", "extra_special_tokens": ["<|eot|>"]}
    write_base("no_bos", "byte_level", "$A", no_bos, 2, CHAT)
    write_base("adds_eos", "fallback", "<s> $A </s>", named, 2, several, jinja_files=False)
    # The layout of older releases: the special tokens are in a file of their own, and there is no generation config.
    folder = write_base("older", "fallback", "<s> $A", {}, 2, CHAT, jinja_files=False)
    (folder / "special_tokens_map.json").write_text(json.dumps({key: {"content": text} for key, text in named.items()}))
    (folder / "added_tokens.json").write_text(json.dumps({"<tool>": 267}))
    (folder / "generation_config.json").unlink()


def answers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stop_ids = torch.tensor(model.generation_config.eos_token_id).reshape(-1).tolist()
    prompts, texts = [tokenizer.encode(prompt) for prompt in PROMPTS], []
    for prompt in prompts:
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False, pad_token_id=-1)[0]
        before, whole = (tokenizer.decode(each, skip_special_tokens=True) for each in (prompt, ids))
        new = tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)
        texts.append(whole.removeprefix(before) if whole.startswith(before) else new)
    names = list(tokenizer.chat_template) if isinstance(tokenizer.chat_template, dict) else [None]
    messages = [{"role": "user", "content": "the end"}]
    kept = {
        "special_tokens": tokenizer.special_tokens_map,
        "all_special_ids": sorted(tokenizer.all_special_ids),
        "added_tokens": tokenizer.get_added_vocab(),
        "chats": {
            str(name): tokenizer.apply_chat_template(messages, chat_template=name)["input_ids"] for name in names
        },
        "model_max_length": tokenizer.model_max_length,
        "stop_ids": stop_ids,
    }
    return {"kept": kept, "temperature": model.generation_config.temperature, "prompts": prompts, "texts": texts}


torch.set_grad_enabled(False)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
write_bases()
found = {base.name: answers(base) for base in sorted(BASES.iterdir())}
with tempfile.TemporaryDirectory() as scratch:
    subprocess.run([sys.argv[1], HERE.parent / "exported_bases.py", scratch], check=True)
    for name, digest in json.loads(Path(scratch, "digests.json").read_text()).items():
        found[name] = answers(Path(scratch, name)) | {"digest": digest}
lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in {"PROMPTS": PROMPTS, **found}.items())
(HERE / "tokenizers.json").write_text(f"{{\n{lines}\n}}\n")
