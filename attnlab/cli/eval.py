"""attnlab eval"""

import argparse
import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import jax

from attnlab.cli.cluster import join_hosts, leaving_on_failure
from attnlab.cli.stored import open_stored
from attnlab.data.corpus import read_pairs
from attnlab.data.loading import Objective, Text, load_splits, load_whole
from attnlab.data.sources import Data
from attnlab.errors import InputError
from attnlab.evaluation.evaluator import Evaluator, require_long_context
from attnlab.evaluation.reach import profile_divergence
from attnlab.evaluation.translation import bleu, translate
from attnlab.reports import evaluation as report
from attnlab.reports.tables import to_json
from attnlab.sharding.hosts import is_leader
from attnlab.storage.descriptions import rebuild
from attnlab.storage.runs import Run, open_model
from attnlab.storage.stored import StoredModel

SAMPLE_TOKENS = 16_384  # scored by --extrapolate and --heads, unless --tokens says otherwise
TASK_EXAMPLES = 32
PRETRAINED_SEQ_LEN = 1024


@leaving_on_failure()
def run(options: argparse.Namespace) -> None:
    join_hosts(options)
    stored, model, config = open_stored(options)
    run = stored if isinstance(stored, Run) else None
    trained_on, trained = _defaults(stored)
    data, mesh = config.override(trained_on), config.setting("Training", "mesh")
    config.require_flags_read()
    if data.tokenizer != trained_on.tokenizer:
        raise InputError("A trained model keeps its tokenizer: Data.tokenizer cannot be set here.")
    if options.extrapolate or options.tasks:
        require_long_context(model, options.rope_scaling)
    elif options.rope_scaling:
        raise InputError("--rope-scaling applies to --extrapolate and --tasks. Add one of them.")
    scored = options.stride or (trained.scored and min(trained.scored, options.seq_len or trained.seq_len))
    objective = dataclasses.replace(trained, seq_len=options.seq_len or trained.seq_len, scored=scored)
    objective.stride(model)
    other = options.compare and _comparable(open_model(options.compare), stored)
    if options.plots:
        Path(options.plots).mkdir(parents=True, exist_ok=True)
    evaluator_of = functools.partial(Evaluator, objective=objective, batch_size=options.batch_size, mesh=mesh)
    evaluator = evaluator_of(on_host := stored.on_host(model), stored.tokenizer())
    own_data = data == trained_on and options.data is None
    text = _validation_text(evaluator, data, run) if own_data else load_whole(data, model, evaluator.tokenizer)

    results: dict[str, Any] = {"step": run and run.revision(), **evaluator.score(text, options.tokens)}
    sample = options.tokens or SAMPLE_TOKENS
    if model.shape == "encoder_decoder":
        results |= _translation(evaluator, on_host, text, data.validation() if own_data else data, options.tokens)
    if options.extrapolate:
        results["extrapolation"] = evaluator.extrapolation(text, sample, scaling=options.rope_scaling)
    if options.tasks:
        results["tasks"] = evaluator.tasks(TASK_EXAMPLES, scaling=options.rope_scaling)
    if options.heads or other:
        results["heads"] = evaluator.heads(text, sample)
    if other:
        theirs = evaluator_of(other.on_host(), evaluator.tokenizer).heads(text, sample)
        profiles = results["heads"]["distance_profile"], theirs["distance_profile"]
        results["comparison"] = {"model": options.compare, **profile_divergence(*profiles)}
    if not is_leader():
        return
    print(to_json(results) if options.json else report.as_text(results))
    if options.plots:
        for name, figure in report.figures(results).items():
            figure.savefig(Path(options.plots, f"{name}.png"), dpi=120)


def _defaults(stored: StoredModel) -> tuple[Data, Objective]:
    if isinstance(stored, Run):
        return rebuild(stored.manifest()["data"]), rebuild(stored.manifest()["objective"])
    return Data(tokenizer=stored.tokenizer_name()), Objective(min(stored.model_config().max_length, PRETRAINED_SEQ_LEN))


def _validation_text(evaluator: Evaluator, data: Data, run: Run | None) -> Text:
    splits = load_splits(data, evaluator.objective, evaluator.config, evaluator.tokenizer)
    if run and splits.fingerprint != run.manifest()["data_fingerprint"]:
        raise InputError("The run's data has changed, so its validation text is not known. Name a text with --data.")
    return splits.validation


def _comparable(other: StoredModel, stored: StoredModel) -> StoredModel:
    if other.tokenizer().fingerprint != stored.tokenizer().fingerprint:
        raise InputError(f"{other.name} has another tokenizer, so its distances do not compare.")
    if (shape := other.model_config().shape) != stored.model_config().shape:
        raise InputError(f"{other.name} is another shape of model: {shape}.")
    return other


def _translation(evaluator: Evaluator, model: Any, text: Any, data: Data | None, limit: int | None) -> dict[str, Any]:
    """References are read from `data` where there is one, since a tokenizer may not give the text back exactly."""
    count, tokenizer = len(text.target.offsets) - 1, evaluator.tokenizer
    step = max(int(text.target.offsets[-1]) // limit, 1) if limit else 1
    if data is None:
        pairs = [tuple(tokenizer.decode(side.document(i)) for side in text) for i in range(0, count, step)]
    else:
        pairs = list(itertools.islice(read_pairs(data), 0, None, step))
    sources, references = zip(*pairs, strict=True)
    model, length = jax.device_put(model), evaluator.objective.seq_len  # decoding is not sharded
    return bleu(translate(model, tokenizer, sources, length, evaluator.batch_size or 32), references)
