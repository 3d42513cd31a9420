"""Every check that an experiment can run in a folder. Nothing here compiles, writes or runs on a device."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from attnlab.attention import selection
from attnlab.attention.call import Call
from attnlab.attention.doctor.verdicts import Check
from attnlab.data.batches import Batch, Integers, Rows, training_batch
from attnlab.data.loading import load_splits, with_vocabulary
from attnlab.data.tokenizers import Tokenizer, load_tokenizer
from attnlab.errors import InputError
from attnlab.evaluation.losses import read_batch
from attnlab.models.build import abstract_model, count_parameters
from attnlab.models.config import Model
from attnlab.models.layers import logits
from attnlab.storage.descriptions import OBJECT, describe
from attnlab.storage.runs import Run, open_model
from attnlab.storage.stored import StoredModel
from attnlab.training.experiment import Experiment, Training
from attnlab.training.start import require_fit
from attnlab.training.throughput import product_flops

# What a continued run may change. Data is compared by its fingerprint, so that files may move.
_FREE = {
    "model": {"backend", "remat", "mlp_chunk"},
    "objective": set(),
    "optimizer": set(),
    "training": {field.name for field in dataclasses.fields(Training)}
    - {"batch_size", "seed", "start_from", "checkpoint_folder"},
}


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Experiment  # with the vocabulary's size and the model's type filled in
    tokenizer: Tokenizer
    training_rows: Rows
    validation_rows: Rows
    data_fingerprint: str
    start: StoredModel | None
    parameters: int
    products: int  # FLOPs of one row's forward pass, outside attention
    checks: list[Check]  # that its attention calls need on this device

    @classmethod
    def of(cls, experiment: Experiment) -> "Plan":
        experiment = experiment.continuing(None)
        tokenizer = load_tokenizer(experiment.data.tokenizer)
        model, objective = with_vocabulary(experiment.model, tokenizer).with_dtype(), experiment.objective
        training = experiment.training.anchored()
        if start := open_model(training.start_from) if training.start_from else None:
            require_fit(start, model, tokenizer)
        checks: list[Check] = []
        parameters, products = trace_model(
            model, objective.seq_len, lambda call: checks.extend(selection.needed_checks(model.backend, call))
        )
        splits = load_splits(experiment.data, objective, model, tokenizer)
        rows = objective.rows(splits.training, model, tokenizer, training=True)
        validation = objective.rows(splits.validation, model, tokenizer)
        experiment = dataclasses.replace(experiment, model=model, data=experiment.data.anchored(), training=training)
        return cls(experiment, tokenizer, rows, validation, splits.fingerprint, start, parameters, products, checks)

    def batch(self, step: int, own: Integers | None = None) -> Batch:
        training = self.experiment.training
        return training_batch(self.training_rows, training.seed, step, training.batch_size, own)

    def manifest(self) -> dict[str, Any]:
        return {
            **{name: describe(part) for name, part in vars(self.experiment).items()},
            "tokenizer": {"name": self.tokenizer.name, "fingerprint": self.tokenizer.fingerprint},
            "data_fingerprint": self.data_fingerprint,
            "parameters": self.parameters,
        }

    def require_same_run(self, run: Run) -> None:
        if run.has_results() and (difference := next(self._differences(run.manifest()), None)):
            raise InputError(f"{run.folder} holds another run: {difference}. Choose another --workdir.")
        if (owner := run.owner_of_checkpoints()) and (difference := next(self._differences(owner), None)):
            raise InputError(f"{run.checkpoints} holds another run: {difference}. Choose another checkpoint_folder.")

    def _differences(self, stored: dict[str, Any]) -> Iterator[str]:
        current = self.manifest()
        if stored["tokenizer"]["fingerprint"] != self.tokenizer.fingerprint:
            yield f"its tokenizer, {stored['tokenizer']['name']}, is not this {self.tokenizer.name}"
        for part, free in _FREE.items():
            for name, value in stored[part].items():
                if name not in free and value != current[part].get(name):
                    there, here = (_brief(each) for each in (value, current[part].get(name)))
                    yield f"its {stored[part][OBJECT]}.{name} is {there}, not {here}"
        if stored["data_fingerprint"] != self.data_fingerprint:
            source = stored["data"].get("source") or "Python's standard library"
            yield f"its data, from {source}, differs from this data or is split another way"


def trace_model(config: Model, length: int, on_call: Callable[[Call], Any]) -> tuple[int, int]:
    """Runs the model on shapes alone, which raises whatever it would, and shows `on_call` each attention call.

    Gives the number of parameters, and the FLOPs of one row's forward pass outside attention.
    """
    model = abstract_model(dataclasses.replace(config, backend="xla"))  # that one needs no check on the device
    structure, weights = nnx.split(model)
    ids = np.ones((1, length), np.int32)
    batch = Batch(ids, ids, ids, ids > 0, *((ids, ids) if config.shape == "encoder_decoder" else ()))

    def read(weights: Any, batch: Batch) -> jax.Array:
        model = nnx.merge(structure, weights)
        output, *_ = read_batch(model, batch, probe=lambda call, _: on_call(call))
        return logits(output.hidden, model.vocabulary.output_table)

    products = product_flops(jax.make_jaxpr(read)(weights, batch).jaxpr)
    return count_parameters(model), products


def _brief(described: Any) -> str:
    if isinstance(described, dict) and OBJECT in described:
        settings = ", ".join(f"{name}={_brief(value)}" for name, value in described.items() if name != OBJECT)
        return f"{described[OBJECT]}({settings})"
    return f"[{', '.join(map(_brief, described))}]" if isinstance(described, list) else repr(described)
