"""`attnlab generate`: continues prompts, or translates them with an encoder-decoder."""

import argparse
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from attnlab.cli.stored import open_stored
from attnlab.data.files import read_text
from attnlab.errors import InputError
from attnlab.generation.sampling import Sampling
from attnlab.generation.text import generate, stream
from attnlab.reports.tables import to_json


def run(options: argparse.Namespace) -> None:
    sampling = Sampling(options.temperature, options.top_k, options.top_p)
    prompts = [*options.prompt, *map(_read_prompt, options.prompt_file)]
    if not prompts:
        raise InputError("Give a --prompt or a --prompt-file. An empty prompt starts a new document.")
    stored, model_config, config = open_stored(options)
    config.require_flags_read()
    tokenizer = stored.tokenizer()
    model = stored.model(model_config)
    settings = {
        **dataclasses.asdict(sampling),
        "seed": options.seed,
        "stop": [*options.stop, *options.stop_id],
        "cache": options.cache,
    }

    # A decoder's output continues its prompt, so the prompt is printed too. A translation stands alone.
    prefixes = prompts if model_config.shape == "decoder" else [""] * len(prompts)
    if len(prompts) == 1 and not options.json:
        _print_stream(prefixes[0], stream(model, tokenizer, prompts[0], options.tokens, **settings))
        return
    texts = generate(model, tokenizer, prompts, options.tokens, **settings)
    if options.json:
        print(to_json([{"prompt": prompt, "text": text} for prompt, text in zip(prompts, texts, strict=True)]))
    else:
        print("\n---\n".join(prefix + text for prefix, text in zip(prefixes, texts, strict=True)))


def _read_prompt(file: str) -> str:
    return "".join(read_text(Path(file).expanduser(), "utf-8"))


def _print_stream(prefix: str, pieces: Iterable[str]) -> None:
    """Prints each piece as it arrives. `prefix` waits for the first one, so that a refused prompt prints nothing."""
    for piece in pieces:
        print(prefix + piece, end="", flush=True)
        prefix = ""
    print(prefix)
