"""attnlab generate"""

import argparse
from pathlib import Path

from attnlab.cli.stored import open_stored
from attnlab.data.files import read_text
from attnlab.errors import InputError
from attnlab.generation.sampling import Sampling
from attnlab.generation.text import generate, stream
from attnlab.reports.tables import to_json


def run(options: argparse.Namespace) -> None:
    sampling = vars(Sampling(options.temperature, options.top_k, options.top_p))
    prompts = [*options.prompt, *("".join(read_text(Path(name).expanduser(), "utf-8")) for name in options.prompt_file)]
    if not prompts:
        raise InputError("Give a --prompt or a --prompt-file. An empty prompt starts a new document.")
    stored, model_config, config = open_stored(options)
    config.require_flags_read()
    tokenizer, model = stored.tokenizer(), stored.model(model_config)
    settings = {**sampling, "seed": options.seed, "stop": [*options.stop, *options.stop_id], "cache": options.cache}
    openings = prompts if model_config.shape == "decoder" else [""] * len(prompts)
    if len(prompts) == 1 and not options.json:
        opening = openings[0]  # printed with the first piece, so that a refusal prints nothing
        for piece in stream(model, tokenizer, prompts[0], options.tokens, **settings):
            print(opening + piece, end="", flush=True)
            opening = ""
        print(opening)
        return
    texts = generate(model, tokenizer, prompts, options.tokens, **settings)
    if options.json:
        print(to_json([{"prompt": prompt, "text": text} for prompt, text in zip(prompts, texts, strict=True)]))
    else:
        print(*map(str.__add__, openings, texts), sep="\n---\n")
