"""Every check that an experiment can run in a folder. Nothing here compiles, writes or runs on a device."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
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
from attnlab.models.config import COMPUTE_SETTINGS, Model
from attnlab.models.layers import logits
from attnlab.models.weights import by_path, weights_of
from attnlab.storage import user_code
from attnlab.storage.descriptions import BUILT_IN, OBJECT, describe, in_brief, rebuild, users_classes
from attnlab.storage.runs import Run
from attnlab.storage.stored import StoredModel
from attnlab.training.experiment import Experiment, Optimizer, Training
from attnlab.training.start import RecordedBase, locate_base, open_start, opens_prompts, require_fit
from attnlab.training.throughput import product_flops

# What a continued run may change. Its data, its tokenizer and its base are compared by content, so that they may move.
_FREE = {
    "model": set(COMPUTE_SETTINGS),
    "objective": set(),
    "optimizer": set(),
    "training": {field.name for field in dataclasses.fields(Training)} - {"batch_size", "seed", "checkpoint_folder"},
}


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Experiment  # with the vocabulary's size and the model's type filled in
    tokenizer: Tokenizer
    training_rows: Rows
    validation_rows: Rows
    splits: Splits
    start: StoredModel | None
    parameters: int
    products: int  # FLOPs of one row's forward pass, outside attention
    checks: list[Check]  # that its attention calls need on this device

    @classmethod
    def of(cls, experiment: Experiment, run: Run | None = None) -> "Plan":
        """If `run` has begun, the plan keeps its "auto" settings, its base, its tokenizer and its data's commit."""
        training = experiment.training.anchored()
        begun = run.begun() if run else None
        start = open_start(training.start_from, run) if training.start_from else None
        if start and not begun and experiment.model.sink_positions == "auto":
            inherited = dataclasses.replace(experiment.model, sink_positions=start.model_config().sink_positions)
            experiment = dataclasses.replace(experiment, model=inherited)
        experiment = experiment.continuing(begun)
        data = (experiment.data.at_commits_of(rebuild(begun["data"])) if begun else experiment.data).anchored()
        tokenizer = _tokenizer(data.tokenizer, run)
        model = with_vocabulary(experiment.model, tokenizer).with_dtype()
        objective = experiment.objective
        if start and not isinstance(start, RecordedBase):
            require_fit(start, model, tokenizer)
        tokenizer = tokenizer.for_run(opens_prompts(start), objective.end_id(tokenizer), objective.seq_len)
        checks: list[Check] = []
        parameters, products = trace_model(
            model,
            objective.seq_len,
            lambda call: checks.extend(selection.needed_checks(model.backend, call)),
            stateless=experiment.optimizer.trains == "params",
        )
        splits = load_splits(data, objective, model, tokenizer)
        rows = objective.rows(splits.training, model, tokenizer, training=True)
        validation = objective.rows(splits.validation, model, tokenizer)
        experiment = dataclasses.replace(experiment, model=model, data=data, training=training)
        return cls(experiment, tokenizer, rows, validation, splits, start, parameters, products, checks)

    def batch(self, step: int, own: Integers | None = None) -> Batch:
        training = self.experiment.training
        return training_batch(self.training_rows, training.seed, step, training.batch_size, own)

    def manifest(self) -> dict[str, Any]:
        return {
            **{name: describe(part) for name, part in vars(self.experiment).items()},
            "tokenizer": {"name": self.tokenizer.name, "fingerprint": self.tokenizer.fingerprint},
            "data_fingerprint": self.splits.fingerprint,
            "sources": user_code.digests(users_classes(self.experiment.model)),
            "parameters": self.parameters,
        }

    def require_same_run(self, run: Run) -> "Plan":
        """Refuses a folder that holds another run. Gives this plan, with its base where that now lies."""
        if run.has_results() and (difference := next(self._differences(run.manifest()), None)):
            raise InputError(f"{run.folder} holds another run: {difference}. Choose another --workdir.")
        if (owner := run.owner_of_checkpoints()) and (difference := next(self._differences(owner), None)):
            raise InputError(f"{run.checkpoints} holds another run: {difference}. Choose another checkpoint_folder.")
        if begun := run.begun():
            user_code.require_unchanged(begun["sources"], users_classes(self.experiment.model), run.name)
        name = self.experiment.training.start_from
        if name is None or (recorded := run.start_record()) is None:
            return self
        if (record := locate_base(name, recorded)) is None:
            raise InputError(
                f"{run.folder} holds another run: it started from {recorded['name']}, and {name} does not hold "
                "those weights. Choose another --workdir."
            )
        base = open_start(name, run)
        assert isinstance(base, RecordedBase)
        return dataclasses.replace(self, start=RecordedBase(run, base.record | record))

    def _differences(self, stored: dict[str, Any]) -> Iterator[str]:
        if stored["tokenizer"]["fingerprint"] != self.tokenizer.fingerprint:
            yield f"its tokenizer, {stored['tokenizer']['name']}, is not this {self.tokenizer.name}"
        there, here = stored["training"]["start_from"], self.experiment.training.start_from
        if (there is None) != (here is None):
            yield f"it started from {there or 'random weights'}, not from {here or 'random weights'}"
        for part, free in _FREE.items():
            ours = describe(getattr(self.experiment, part))
            theirs = self._with_present_defaults(stored[part])
            for name in (name for name in ours if name not in free and ours[name] != theirs[name]):
                yield f"its {ours[OBJECT]}.{name} is {in_brief(theirs[name])}, not {in_brief(ours[name])}"
        if stored["data_fingerprint"] != self.splits.fingerprint:
            source = stored["data"].get("source") or "Python's standard library"
            yield f"its data, from {in_brief(source)}, differs from this data or is split another way"

    def _with_present_defaults(self, described: dict[str, Any]) -> dict[str, Any]:
        """Rebuilding a description gives it the settings that have been added since it was stored."""
        known = BUILT_IN | {"Optimizer": Optimizer, "Training": Training} | users_classes(self.experiment.model)
        try:
            return describe(rebuild(described, known))
        except InputError:  # it names a class or a setting that this experiment lacks, which comparing will show
            return collections.defaultdict(lambda: None, described)


def _tokenizer(name: str, run: Run | None) -> Tokenizer:
    """A resumed run uses its own copy of the tokenizer if the original is gone, or is on the Hub and may change."""
    if run and run.tokenizer_folder.exists() and run.latest_step() and not Path(name).exists():
        stored = run.manifest()
        if name == stored["data"]["tokenizer"]:
            tokenizer = run.tokenizer()
            tokenizer.name = stored["tokenizer"]["name"]
            return tokenizer
    return load_tokenizer(name)


def trace_model(
    config: Model, length: int, on_call: Callable[[AttentionInputs], Any], stateless: bool = True
) -> tuple[int, int]:
    """Runs the model on shapes alone, which raises whatever it would, and shows `on_call` each attention call.

    Gives the number of parameters, and the FLOPs of one row's forward pass outside attention.
    If `stateless`, it refuses a layer that changes one of its variables, as no step would keep the change.
    """
    model = abstract_model(dataclasses.replace(config, backend="xla", remat=False))  # xla needs no check on the device
    structure, weights = nnx.split(model)
    ids = np.ones((1, length), np.int32)
    batch = Batch(ids, ids, ids, ids > 0, *((ids, ids) if config.shape == "encoder_decoder" else ()))

    def read(weights: Any, batch: Batch) -> jax.Array:
        model = nnx.merge(structure, weights)
        before = by_path(weights_of(model))
        output, *_ = read_batch(model, batch, probe=lambda call, _: on_call(call))
        for path, after in by_path(weights_of(model)).items():
            if stateless and after is not before.get(path):
                raise InputError(
                    f"A layer changes {'.'.join(map(str, path))} as it runs, and training would discard the change. "
                    "Layers may keep no state from step to step, such as batch statistics or a random stream."
                )
        return logits(output.hidden, model.vocabulary.output_table)

    products = product_flops(jax.make_jaxpr(read)(weights, batch).jaxpr)
    return count_parameters(model), products
