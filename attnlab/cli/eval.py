"""attnlab eval"""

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


@leaving_on_failure()
def run(options: argparse.Namespace) -> None:
    join_hosts(options)
    stored, model, config = open_stored(options)
    if model.shape != stored.model_config().shape:
        raise InputError("A trained model is scored on its own objective: Model.shape cannot be set here.")
    choice = choose_text(stored, config, has_data_flag=bool(options.data))
    mesh = config.setting("Training", "mesh")
    config.require_flags_read()
    other = options.compare and _comparable(open_model(options.compare), stored)
    objective = _objective(options, stored, model)
    heads_stride = _shared_stride(objective, model, other.model_config()) if other else None
    lengths = _longer_contexts(options, stored, model)
    if options.plots:
        Path(options.plots).mkdir(parents=True, exist_ok=True)
    tokenizer = stored.tokenizer()
    text = load_text(choice, stored, objective, model, tokenizer)
    evaluator_of = functools.partial(
        Evaluator, tokenizer=tokenizer, objective=objective, batch_size=options.batch_size, mesh=mesh
    )
    on_host = stored.on_host(model)
    record = model_record(stored, on_host, options.set)
    evaluator = evaluator_of(on_host, record=record, rope_scaling=options.rope_scaling)

    step = stored.revision() if isinstance(stored, Run) else None
    results: dict[str, Any] = {"step": step, **evaluator.score(text, options.tokens)}
    if isinstance(text, Pairs):
        results |= _translation(evaluator, on_host, text, choice.references(), options.tokens)
    fewer = max(min(lengths, default=0) // FULL_SAMPLE_LENGTH, 1)
    if options.extrapolate:
        # Half of the shortest context is scored in one pass, so fewer targets than that would save nothing.
        limit = options.tokens or max(SAMPLE_TOKENS // fewer, min(min(lengths) // 2, SAMPLE_TOKENS))
        results["extrapolation"] = evaluator.extrapolation(text, limit, lengths)
    if options.tasks:
        results["tasks"] = evaluator.tasks(max(TASK_EXAMPLES // fewer, MIN_TASK_EXAMPLES), lengths)
    sample = options.tokens or SAMPLE_TOKENS
    if options.heads or other:
        results["heads"] = evaluator.heads(text, sample, heads_stride)
    if other:
        other_model = other.on_host()
        other_record = model_record(other, other_model)
        theirs = evaluator_of(other_model, record=other_record).heads(text, sample, heads_stride)
        divergence = profile_divergence(results["heads"]["distance_profile"], theirs["distance_profile"])
        against = {name: theirs[name] for name in ("model", "rope_scaling", "text", "tokens", "real_context")}
        results["comparison"] = {"model": options.compare, "against": against, **divergence}
    if not is_leader():
        return
    print(to_json(results) if options.json else report.as_text(results))
    if options.plots:
        plots = {f"{name}.png": to_png(figure) for name, figure in report.figures(results).items()}
        replace_output(Path(options.plots), "eval", plots, [f"{name}.png" for name in report.FIGURES])


def _objective(options: argparse.Namespace, stored: StoredModel, model: Model) -> Objective:
    """That of training, with the flags' length and stride."""
    if isinstance(stored, Run):
        trained = rebuild(stored.manifest()["objective"])
    else:
        trained = Objective(min(trained_length(stored), PRETRAINED_SEQ_LEN))
    seq_len = options.seq_len or trained.seq_len
    scored = options.stride or (trained.scored and min(trained.scored, seq_len))
    objective = dataclasses.replace(trained, seq_len=seq_len, scored=scored)
    objective.stride(model)
    return objective


def _shared_stride(objective: Objective, ours: Model, theirs: Model) -> int | None:
    """The longest at which both models score the same targets. Perceiver AR predicts only a row's last ones."""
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


def _comparable(other: StoredModel, stored: StoredModel) -> StoredModel:
    if other.tokenizer().fingerprint != stored.tokenizer().fingerprint:
        raise InputError(f"{other.name} has another tokenizer, so its distances do not compare.")
    if (shape := other.model_config().shape) != stored.model_config().shape:
        raise InputError(f"{other.name} is another shape of model: {shape}.")
    return other


def _translation(evaluator: Evaluator, model: Any, text: Pairs, data: Data | None, limit: int | None) -> dict[str, Any]:
    """References are read from `data` where there is one, since a tokenizer may not give the text back exactly."""
    tokenizer = evaluator.tokenizer
    length = evaluator.objective.seq_len
    step = max(int(text.target.offsets[-1]) // limit, 1) if limit else 1
    if data is None:
        chosen = range(0, len(text.target.offsets) - 1, step)
        pairs = [tuple(tokenizer.decode(side.document(index)) for side in text) for index in chosen]
    else:
        pairs = list(itertools.islice(read_pairs(data), 0, None, step))
    sources, references = zip(*pairs, strict=True)
    model = jax.device_put(model)  # decoding is not sharded
    translations = translate(model, tokenizer, sources, length, evaluator.batch_size or 32)
    is_long = np.maximum(np.diff(text.source.offsets), np.diff(text.target.offsets)) > length
    return {**bleu(translations, references), "long_pairs": int(is_long[::step].sum())}
