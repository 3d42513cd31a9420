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

NEW_TOKENS, REPEATS = 64, 3


def time_generation(experiment: Experiment, lengths: Sequence[int], torch_python: str | None) -> list[dict[str, Any]]:
    """Of one sequence, with the weights that training would start from. Prompts are cut to fit learned positions."""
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
    return [
        {
            "prompt": length,
            "library": library,
            "prefill_ms": 1e3 * statistics.median(each[index]["prefill"]),
            "decode_tokens_per_second": (tokens - 1) / statistics.median(each[index]["decode"]),
            "same_tokens": f"{np.equal(each[index]['ids'], timings['attnlab'][index]['ids']).sum()} of {tokens}",
        }
        for index, length in enumerate(lengths)
        for library, each in timings.items()
    ]


def _starting_model(experiment: Experiment, tokenizer: Tokenizer) -> Transformer:
    config, name = with_vocabulary(experiment.model, tokenizer), experiment.training.start_from
    start = (stored := open_model(name)).merged(stored.weights()) if name else {}
    weights = jax.jit(lambda start: joined(weights_of(build_model(config)), start))(start)
    return nnx.merge(nnx.graphdef(abstract_model(config)), weights)


def _time_ours(model: Transformer, prompt: Ids, tokens: int) -> dict[str, Any]:
    def once() -> tuple[float, float, list[int]]:
        start, bursts = time.perf_counter(), generate_ids(model, [prompt], tokens, Decoding())
        first, middle = next(bursts), time.perf_counter()
        ids = np.concatenate([first, *bursts], axis=1)[0].tolist()
        return middle - start, time.perf_counter() - middle, ids

    _check(model, prompt, once()[2])
    prefill, decode, ids = zip(*(once() for _ in range(REPEATS)), strict=True)
    return {"prefill": prefill, "decode": decode, "ids": ids[0]}


def _check(model: Transformer, prompt: Ids, ids: list[int]) -> None:
    """The last token must be the likeliest, or as good as, when all before it are read without a cache."""
    if hasattr(model.config.attention, "latents"):  # Perceiver AR's latents lie as in training only by chance
        return
    twin = abstract_model(dataclasses.replace(model.config, backend="reference" if len(prompt) <= 4096 else "auto"))
    twin = nnx.merge(nnx.graphdef(twin), weights_of(model))
    logits = jax.jit(lambda twin, x: last_logits(twin, twin.read(x).hidden))(twin, np.append(prompt, ids[:-1])[None])[0]
    if not logits.max() - logits[ids[-1]] <= (1e-3 if model.config.dtype == "float32" else 0.1) * logits.std():
        raise AssertionError("Cached decoding chose another token than the reference.")


def _time_transformers(
    model: Transformer, tokenizer: Tokenizer, prompts: Sequence[Ids], tokens: int, python: str
) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        export(model, tokenizer, folder)
        request = {"folder": folder, "dtype": model.config.dtype, "tokens": tokens, "repeats": REPEATS}
        request["prompts"] = [prompt.tolist() for prompt in prompts]
        command = [python, "-I", str(Path(__file__).with_name("transformers_peer.py"))]
        ended = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    if ended.returncode:
        raise InputError(
            f"transformers did not run in {python}: {(ended.stderr.strip().splitlines() or ['killed'])[-1]}"
        )
    return json.loads(ended.stdout.splitlines()[-1])
