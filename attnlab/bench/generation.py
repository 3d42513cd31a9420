"""Times prefill and greedy decoding, beside transformers on the same weights and prompts."""

import dataclasses
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from attnlab.data.loading import with_vocabulary
from attnlab.data.tokenizers import Ids, Tokenizer, load_tokenizer
from attnlab.errors import InputError
from attnlab.generation.decoding import Decoding, generate_ids
from attnlab.generation.layout import room_after
from attnlab.models.build import abstract_model, build_model
from attnlab.models.cached import last_logits
from attnlab.models.transformer import Transformer
from attnlab.models.weights import joined, weights_of
from attnlab.storage.hugging_face.export import export
from attnlab.storage.runs import open_model
from attnlab.training.experiment import Experiment

NEW_TOKENS = 64
REPEATS = 3
_LONGEST_REFERENCE = 4096  # the reference backend holds the full matrix of weights


def time_generation(experiment: Experiment, lengths: Sequence[int], torch_python: str | None) -> list[dict[str, Any]]:
    """Times one sequence, with the weights that training would start from. Prompts are cut to fit learned positions."""
    if experiment.model.shape != "decoder":
        return []
    tokenizer = load_tokenizer(experiment.data.tokenizer)
    model = _starting_model(experiment, tokenizer)
    tokens = min(NEW_TOKENS, max(room_after(model.config, 1) // 2, 2))
    lengths = sorted({min(length, room_after(model.config, tokens)) for length in lengths})
    prompts = [np.random.default_rng(length).integers(tokenizer.vocab_size, size=length) for length in lengths]
    timings = {"attnlab": [_time_ours(model, prompt, tokens) for prompt in prompts]}
    if torch_python:
        timings["transformers"] = _time_transformers(model, tokenizer, prompts, tokens, torch_python)

    rows = []
    for index, length in enumerate(lengths):
        our_ids = timings["attnlab"][index]["ids"]
        for library, by_prompt in timings.items():
            timing = by_prompt[index]
            row = {
                "prompt": length,
                "library": library,
                "prefill_ms": 1e3 * statistics.median(timing["prefill"]),
                "decode_tokens_per_second": (tokens - 1) / statistics.median(timing["decode"]),
                "same_tokens": f"{np.equal(timing['ids'], our_ids).sum()} of {tokens}",
            }
            rows.append(row)
    return rows


def _starting_model(experiment: Experiment, tokenizer: Tokenizer) -> Transformer:
    """The model that `Training.start_from` names, with random values for any weights that it lacks."""
    config = with_vocabulary(experiment.model, tokenizer)
    base_weights = {}
    if experiment.training.start_from:
        base = open_model(experiment.training.start_from)
        base_weights = base.merged(base.weights())
    weights = jax.jit(lambda known: joined(weights_of(build_model(config)), known))(base_weights)
    return nnx.merge(nnx.graphdef(abstract_model(config)), weights)


def _time_ours(model: Transformer, prompt: Ids, tokens: int) -> dict[str, Any]:
    """Each repeat's seconds until the first token ("prefill") and for the others ("decode"), and the tokens."""

    def generate_once() -> tuple[float, float, list[int]]:
        start = time.perf_counter()
        bursts = generate_ids(model, [prompt], tokens, Decoding())
        first_token = next(bursts)
        prefill_end = time.perf_counter()
        [ids] = np.concatenate([first_token, *bursts], axis=1).tolist()
        return prefill_end - start, time.perf_counter() - prefill_end, ids

    _, _, ids = generate_once()  # this compiles
    _check_last_token(model, prompt, ids)
    prefill, decode, _ = zip(*(generate_once() for _ in range(REPEATS)), strict=True)
    return {"prefill": prefill, "decode": decode, "ids": ids}


def _check_last_token(model: Transformer, prompt: Ids, ids: list[int]) -> None:
    """The last token must be the likeliest, or nearly so, when all before it are read without a cache."""
    if model.config.traits.max_outputs is not None:
        return  # in decoding, Perceiver AR's latents begin at another token than in one pass over the same text
    config = dataclasses.replace(model.config, backend="reference" if len(prompt) <= _LONGEST_REFERENCE else "auto")
    reference = nnx.merge(nnx.graphdef(abstract_model(config)), weights_of(model))
    context = np.append(prompt, ids[:-1])[None]
    [logits] = jax.jit(lambda model, tokens: last_logits(model, model.read(tokens).hidden))(reference, context)
    tolerance = (1e-3 if model.config.dtype == "float32" else 0.1) * logits.std()
    if not logits.max() - logits[ids[-1]] <= tolerance:
        raise AssertionError("Cached decoding chose another token than the reference.")


def _time_transformers(
    model: Transformer, tokenizer: Tokenizer, prompts: Sequence[Ids], tokens: int, python: str
) -> list[dict[str, Any]]:
    """Exports the model, and runs transformers_peer.py on it. Gives what `_time_ours` does, for each prompt."""
    with tempfile.TemporaryDirectory() as folder:
        export(model, tokenizer, folder)
        request = {"folder": folder, "dtype": model.config.dtype, "tokens": tokens, "repeats": REPEATS}
        request["prompts"] = [prompt.tolist() for prompt in prompts]
        command = [python, "-I", str(Path(__file__).with_name("transformers_peer.py"))]
        ended = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    if ended.returncode:
        error_lines = ended.stderr.strip().splitlines()
        raise InputError(f"transformers did not run in {python}: {error_lines[-1] if error_lines else 'killed'}")
    return json.loads(ended.stdout.splitlines()[-1])
