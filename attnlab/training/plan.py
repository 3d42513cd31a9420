"""Settles and checks an experiment, and loads its data. Nothing here compiles, writes to a run or uses a device."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from attnlab.attention import selection
from attnlab.attention.doctor.verdicts import Check
from attnlab.attention.inputs import AttentionInputs
from attnlab.data.batches import Batch, Integers, Rows, training_batch
from attnlab.data.loading import Splits, load_splits, with_vocabulary
from attnlab.data.tokenizers import Tokenizer, load_tokenizer
from attnlab.errors import InputError
from attnlab.evaluation.losses import read_batch
from attnlab.models.build import abstract_model, count_parameters
from attnlab.models.config import Model
from attnlab.models.layers import logits
from attnlab.models.weights import by_path, weights_of
from attnlab.storage import user_code
from attnlab.storage.descriptions import describe, rebuild
from attnlab.storage.runs import Run
from attnlab.storage.stored import StoredModel
from attnlab.training.base import RecordedBase, open_base, require_same_tokenizer, require_weights_fit
from attnlab.training.callbacks import callback_digests, describe_callback
from attnlab.training.experiment import Experiment
from attnlab.training.throughput import FlopCount, matmul_flops


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that a run needs before it compiles."""

    experiment: Experiment  # with its "auto" settings, its paths and the vocabulary's size filled in
    tokenizer: Tokenizer
    training_rows: Rows
    validation_rows: Rows
    splits: Splits
    start: StoredModel | None  # the base: the model that training starts from
    parameters: int
    flops: FlopCount
    checks: list[Check]  # of the backends, which the model's attention calls need on this device

    @classmethod
    def of(cls, experiment: Experiment, run: Run | None = None) -> "Plan":
        """If `run` has begun, the plan keeps its "auto" settings, its base, its tokenizer and its data's commit."""
        base_name = experiment.training.anchored().start_from
        base = open_base(base_name, run) if base_name else None
        experiment = _settled(experiment, run, base)
        tokenizer = _tokenizer_for(experiment, run, base)
        model = with_vocabulary(experiment.model, tokenizer).with_dtype()
        if base and not isinstance(base, RecordedBase):
            require_weights_fit(base, model)

        objective = experiment.objective
        checks: list[Check] = []
        traced = trace_model(
            model,
            objective.seq_len,
            on_attend=lambda inputs: checks.extend(selection.needed_checks(model.backend, inputs)),
            stateless=experiment.optimizer.trains == "params",
        )
        splits = load_splits(experiment.data, objective, model, tokenizer)
        return cls(
            experiment=dataclasses.replace(experiment, model=model),
            tokenizer=tokenizer,
            training_rows=objective.rows(splits.training, model, tokenizer, training=True),
            validation_rows=objective.rows(splits.validation, model, tokenizer),
            splits=splits,
            start=base,
            parameters=traced.parameters,
            flops=traced.flops,
            checks=checks,
        )

    def batch(self, step: int, rows: Integers | None = None) -> Batch:
        """The batch of a step, or only these rows of it."""
        training = self.experiment.training
        return training_batch(self.training_rows, training.seed, step, training.batch_size, rows)

    def manifest(self) -> dict[str, Any]:
        """The part of model.json that the plan settles."""
        callbacks = self.experiment.training.callbacks
        descriptions = {name: describe(part) for name, part in vars(self.experiment.without_callbacks()).items()}
        descriptions["training"]["callbacks"] = [describe_callback(callback) for callback in callbacks]
        return {
            **descriptions,
            "tokenizer": {"name": self.tokenizer.name, "fingerprint": self.tokenizer.fingerprint},
            "data_fingerprint": self.splits.fingerprint,
            "sources": callback_digests(callbacks) | user_code.digests(self.experiment.users_classes()),
            "parameters": self.parameters,
        }


class TracedModel(NamedTuple):
    parameters: int
    flops: FlopCount


def trace_model(
    config: Model, length: int, on_attend: Callable[[AttentionInputs], Any], stateless: bool = True
) -> TracedModel:
    """Runs the model on the shapes of one row, which raises whatever a real run would.

    Args:
        on_attend: is shown the inputs of each attention call.
        stateless: whether to refuse a layer that changes one of its variables, since no step would keep the change.
    """
    model = abstract_model(dataclasses.replace(config, backend="xla", remat=False))  # xla needs no check on the device
    graphdef, weights = nnx.split(model)
    ids = np.ones((1, length), np.int32)
    batch = Batch(tokens=ids, segment_ids=ids, targets=ids, scored=ids > 0)
    if config.shape == "encoder_decoder":
        batch = batch._replace(source=ids, source_segment_ids=ids)
    head_widths = {}

    def probe(inputs: AttentionInputs, _: Any) -> jax.Array:
        on_attend(inputs)
        return jnp.zeros((inputs.k.shape[-1], inputs.v.shape[-1]))  # a probe returns arrays, so a shape tells these

    def forward(weights: Any, batch: Batch) -> jax.Array:
        model = nnx.merge(graphdef, weights)
        before = by_path(weights_of(model))
        output, _, _ = read_batch(model, batch, probe=probe)
        if stateless:
            _require_unchanged(before, by_path(weights_of(model)))
        for layer, stats in output.stats.items():
            head_widths[layer] = config.head_width if stats.observed is None else sum(stats.observed.shape) / 2
        return logits(output.hidden, model.vocabulary.output_table)

    jaxpr = jax.make_jaxpr(forward)(weights, batch).jaxpr
    return TracedModel(count_parameters(model), FlopCount(matmul_flops(jaxpr), head_widths))


def _require_unchanged(before: dict[Any, Any], after: dict[Any, Any]) -> None:
    for path, value in after.items():
        if value is not before.get(path):
            raise InputError(
                f"A layer changes {'.'.join(map(str, path))} as it runs, and training would discard the change. "
                "Layers may keep no state from step to step, such as batch statistics or a random stream."
            )


def _settled(experiment: Experiment, run: Run | None, base: StoredModel | None) -> Experiment:
    """The experiment with absolute paths, and with what it leaves open taken from the begun run or from the base."""
    manifest = run.begun() if run else None
    if base and not manifest and experiment.model.sink_positions == "auto":
        model = dataclasses.replace(experiment.model, sink_positions=base.model_config().sink_positions)
        experiment = dataclasses.replace(experiment, model=model)
    experiment = experiment.continuing(manifest)
    data = experiment.data.at_commits_of(rebuild(manifest["data"])) if manifest else experiment.data
    return dataclasses.replace(experiment, data=data.anchored(), training=experiment.training.anchored())


def _tokenizer_for(experiment: Experiment, run: Run | None, base: StoredModel | None) -> Tokenizer:
    """The run's tokenizer. It gives prompts the start token, unless the run tunes a base that does not."""
    name = experiment.data.tokenizer
    if base is None or isinstance(base, RecordedBase):
        tokenizer = _load_tokenizer(name, run)
        opens_prompts = base is None or base.opens_prompts
    else:
        base_tokenizer = base.tokenizer()
        tokenizer = base_tokenizer if name == base.tokenizer_name() else load_tokenizer(name)
        require_same_tokenizer(base, base_tokenizer, tokenizer)
        opens_prompts = base_tokenizer.opens_prompts
    objective = experiment.objective
    return tokenizer.for_run(opens_prompts, objective.end_id(tokenizer), objective.seq_len)


def _load_tokenizer(name: str, run: Run | None) -> Tokenizer:
    """A resumed run uses its own copy of the tokenizer if the original is gone, or is on the Hub and may change."""
    if run and run.tokenizer_folder.exists() and run.latest_step() and not Path(name).exists():
        manifest = run.manifest()
        if name == manifest["data"]["tokenizer"]:
            tokenizer = run.tokenizer()
            tokenizer.name = manifest["tokenizer"]["name"]
            return tokenizer
    return load_tokenizer(name)
