"""The command `attnlab eval`, which scores a stored model."""

import argparse
import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from attnlab.cli.cluster import join_hosts, leaving_on_failure
from attnlab.cli.eval_text import choose_text, load_text
from attnlab.cli.stored import open_stored
from attnlab.data.corpus import Pairs, read_pairs
from attnlab.data.loading import Objective
from attnlab.data.sources import Data
from attnlab.errors import InputError
from attnlab.evaluation.evaluator import Evaluator, require_decoder
from attnlab.evaluation.provenance import model_record, trained_length
from attnlab.evaluation.reach import profile_divergence
from attnlab.evaluation.rope_scaling import require_scalable
from attnlab.evaluation.translation import bleu, translate
from attnlab.models.config import Model
from attnlab.plots import to_png
from attnlab.reports import evaluation as report
from attnlab.reports.output import replace_output
from attnlab.reports.tables import to_json
from attnlab.sharding.hosts import is_leader
from attnlab.storage.descriptions import rebuild
from attnlab.storage.runs import Run, open_model
from attnlab.storage.stored import StoredModel

SAMPLE_TOKENS = 16_384  # scored by --extrapolate and --heads, unless --tokens says otherwise
TASK_EXAMPLES = 32
MULTIPLES = (1, 2, 4, 8)
PRETRAINED_SEQ_LEN = 1024
# Attention costs more for each token of a longer context. Where --extrapolate and --tasks start above this length,
# they take proportionally fewer targets and examples.
FULL_SAMPLE_LENGTH = 2048
MIN_TASK_EXAMPLES = 4
TRANSLATION_BATCH_SIZE = 32  # unless --batch-size says otherwise


@leaving_on_failure()
def run(options: argparse.Namespace) -> None:
    join_hosts(options)

    # Every flag is checked before any text or weights are read.
    stored, model_config, config = open_stored(options)
    if model_config.shape != stored.model_config().shape:
        raise InputError("A trained model is scored on its own objective: Model.shape cannot be set here.")
    choice = choose_text(stored, config, has_data_flag=bool(options.data))
    mesh = config.setting("Training", "mesh")
    config.require_flags_read()
    other = _open_comparable(options.compare, stored) if options.compare else None
    objective = _objective(options, stored, model_config)
    heads_stride = _shared_stride(objective, model_config, other.model_config()) if other else None
    lengths = _longer_contexts(options, stored, model_config)
    if options.plots:
        Path(options.plots).mkdir(parents=True, exist_ok=True)

    tokenizer = stored.tokenizer()
    text = load_text(choice, stored, objective, model_config, tokenizer)
    evaluator_of = functools.partial(
        Evaluator, tokenizer=tokenizer, objective=objective, batch_size=options.batch_size, mesh=mesh
    )
    model = stored.on_host(model_config)
    evaluator = evaluator_of(model, record=model_record(stored, model, options.set), rope_scaling=options.rope_scaling)

    step = stored.revision() if isinstance(stored, Run) else None
    results: dict[str, Any] = {"step": step, **evaluator.score(text, options.tokens)}
    if isinstance(text, Pairs):
        results |= _translation(evaluator, model, text, choice.references(), options.tokens)
    if options.extrapolate:
        limit = options.tokens or _extrapolation_targets(min(lengths))
        results["extrapolation"] = evaluator.extrapolation(text, limit, lengths)
    if options.tasks:
        examples = max(TASK_EXAMPLES // _sample_divisor(min(lengths)), MIN_TASK_EXAMPLES)
        results["tasks"] = evaluator.tasks(examples, lengths)
    heads_limit = options.tokens or SAMPLE_TOKENS
    if options.heads or other:
        results["heads"] = evaluator.heads(text, heads_limit, heads_stride)
    if other:
        other_model = other.on_host()
        other_evaluator = evaluator_of(other_model, record=model_record(other, other_model))
        other_heads = other_evaluator.heads(text, heads_limit, heads_stride)
        results["comparison"] = {"model": options.compare, **_comparison(results["heads"], other_heads)}

    if is_leader():
        print(to_json(results) if options.json else report.as_text(results))
        if options.plots:
            plots = {f"{name}.png": to_png(figure) for name, figure in report.figures(results).items()}
            replace_output(Path(options.plots), "eval", plots, [f"{name}.png" for name in report.FIGURES])


def _objective(options: argparse.Namespace, stored: StoredModel, model: Model) -> Objective:
    """The objective of training, with the flags' length and stride."""
    if isinstance(stored, Run):
        trained = rebuild(stored.manifest()["objective"])
    else:
        trained = Objective(min(trained_length(stored), PRETRAINED_SEQ_LEN))
    seq_len = options.seq_len or trained.seq_len
    scored = options.stride or (trained.scored and min(trained.scored, seq_len))
    objective = dataclasses.replace(trained, seq_len=seq_len, scored=scored)
    objective.stride(model)  # refuses a stride that this model cannot score
    return objective


def _shared_stride(objective: Objective, ours: Model, theirs: Model) -> int | None:
    """The longest stride at which both models score the same targets. Perceiver AR predicts only a row's last."""
    if ours.shape != "decoder":
        return None
    return min(objective.stride(ours), dataclasses.replace(objective, scored=None).stride(theirs))


def _longer_contexts(options: argparse.Namespace, stored: StoredModel, model: Model) -> list[int]:
    """The lengths of --extrapolate and --tasks: multiples of the trained length, or of --seq-len if that is given."""
    trained = trained_length(stored)
    lengths = []
    if options.extrapolate or options.tasks:
        require_decoder(model)
        lengths = [multiple * (options.seq_len or trained) for multiple in sorted(set(options.multiples or MULTIPLES))]
    elif options.multiples:
        raise InputError("--multiples applies to --extrapolate and --tasks. Add one of them.")
    if options.rope_scaling:
        require_decoder(model)
        require_scalable(model, options.rope_scaling)
        if max([options.seq_len or 0, *lengths]) <= trained:
            raise InputError(
                f"--rope-scaling applies to contexts beyond the trained length, {trained:,}, and there is none here. "
                "Add --extrapolate or --tasks, or raise --seq-len."
            )
    return lengths


def _sample_divisor(shortest_context: int) -> int:
    """How many times fewer targets and examples to take than at `FULL_SAMPLE_LENGTH`."""
    return max(shortest_context // FULL_SAMPLE_LENGTH, 1)


def _extrapolation_targets(shortest_context: int) -> int:
    """How many targets --extrapolate scores by default."""
    one_window = min(shortest_context // 2, SAMPLE_TOKENS)  # a pass scores this many, so fewer would save nothing
    return max(SAMPLE_TOKENS // _sample_divisor(shortest_context), one_window)


def _open_comparable(name: str, stored: StoredModel) -> StoredModel:
    """Opens the model that --compare names, and refuses it if it cannot score the same targets."""
    other = open_model(name)
    if other.tokenizer().fingerprint != stored.tokenizer().fingerprint:
        raise InputError(f"{other.name} has another tokenizer, so its distances do not compare.")
    if (shape := other.model_config().shape) != stored.model_config().shape:
        raise InputError(f"{other.name} is another shape of model: {shape}.")
    return other


def _comparison(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Compares two results of `Evaluator.heads`, and records what the second was computed from."""

    def profiles(heads: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(heads["layers"], heads["distance_profile"], strict=True))

    against = {name: theirs[name] for name in ("model", "rope_scaling", "text", "tokens", "real_context")}
    return {"against": against, **profile_divergence(profiles(ours), profiles(theirs))}


def _translation(evaluator: Evaluator, model: Any, text: Pairs, data: Data | None, limit: int | None) -> dict[str, Any]:
    """The BLEU score of all pairs, or of evenly spread ones that hold about `limit` target tokens.

    References are read from `data` where there is one, since a tokenizer may not give the text back exactly.
    """
    tokenizer = evaluator.tokenizer
    length = evaluator.objective.seq_len
    target_tokens = int(text.target.offsets[-1])
    every = max(target_tokens // limit, 1) if limit else 1
    if data is None:
        indices = range(0, len(text.target.offsets) - 1, every)
        pairs = [tuple(tokenizer.decode(side.document(index)) for side in text) for index in indices]
    else:
        pairs = list(itertools.islice(read_pairs(data), 0, None, every))
    sources, references = zip(*pairs, strict=True)

    model = jax.device_put(model)  # decoding is not sharded
    translations = translate(model, tokenizer, sources, length, evaluator.batch_size or TRANSLATION_BATCH_SIZE)
    is_long = np.maximum(np.diff(text.source.offsets), np.diff(text.target.offsets)) > length
    return {**bleu(translations, references), "long_pairs": int(is_long[::every].sum())}
