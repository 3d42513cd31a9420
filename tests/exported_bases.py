"""Exports of the tiny models in transformers_answers/bases. As a script, it writes them all under a folder."""

import hashlib
import json
import sys
from pathlib import Path

import attnlab
from attnlab.data.tokenizers import load_tokenizer

BASES = Path(__file__).parent / "transformers_answers/bases"
NAMES = ["several_eos", "no_bos", "adds_eos", "older"]
ROUTES = ["imported", "tuned", "scratch"]


def model_and_tokenizer(name, route, scratch):
    """The base's weights, with its tokenizer as it is after that route: straight from the base, or through a run."""
    model, tokenizer = attnlab.load(BASES / name)
    if route != "imported":
        fresh = load_tokenizer(str(BASES / name))
        fresh.for_run(route == "scratch" or tokenizer.opens_prompts, fresh.end_id, 32).save(scratch / "tokenizer")
        tokenizer = load_tokenizer(str(scratch / "tokenizer"))
    return model, tokenizer


def digest(folder):
    """Of all but the weights, which other tests check."""
    paths = sorted(path for path in folder.rglob("*.*") if path.suffix != ".safetensors")
    return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in paths)).hexdigest()


if __name__ == "__main__":
    out, digests = Path(sys.argv[1]), {}
    for name in NAMES:
        for route in ROUTES:
            attnlab.export(*model_and_tokenizer(name, route, out), out / f"{name}-{route}")
            digests[f"{name}-{route}"] = digest(out / f"{name}-{route}")
    (out / "digests.json").write_text(json.dumps(digests))
