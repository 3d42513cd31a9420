"""The base of a run: the stored model that its training starts from. A base is known by its weights, not its name."""

import dataclasses
import logging
from typing import Any

from attnlab.data.locations import at_revision, is_hub_name, split_revision
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.evaluation.provenance import trained_length
from attnlab.models.config import COMPUTE_SETTINGS, Model
from attnlab.models.weights import Weights, why_unfit
from attnlab.storage.descriptions import describe, in_brief, rebuild
from attnlab.storage.runs import Run, StartRecord, fingerprint, open_model
from attnlab.storage.stored import StoredModel
from attnlab.training.experiment import Experiment

logger = logging.getLogger(__name__)

_NOT_REPORTED = (*COMPUTE_SETTINGS, "dtype", "lora")  # as differences between a model and its base


@dataclasses.dataclass
class RecordedBase(StoredModel):
    """The base of a run that has a checkpoint. It may since have moved, gone, or been trained further."""

    run: Run
    record: StartRecord
    verified_weights: Weights | None = None  # if they have just been read, to compare their fingerprint

    def __post_init__(self) -> None:
        self.name = self.record["name"]

    @property
    def opens_prompts(self) -> bool:
        """Whether prompts get the start token. Format 1 did not record this, and there they always did."""
        return self.record.get("opens_prompts", True)

    def model_config(self) -> Model:
        return rebuild(self.record["model"])

    def weights(self) -> Weights:
        weights = self.verified_weights or self.run.frozen_weights(self.record)
        self.verified_weights = None  # or they would fill the host's memory for the whole run
        return weights

    def tokenizer_name(self) -> str:
        return (self.run.begun() or {})["data"]["tokenizer"]

    def revision(self) -> str | int | None:
        return self.record["revision"]


def open_base(name: str, run: Run | None) -> StoredModel:
    """The model of that name, or for a run that has a checkpoint, the base that it recorded."""
    if run is None or run.start_record() is None:
        return open_model(name)
    return RecordedBase(run, _complete_record(name, run))


def pinned_name(name: str, revision: Any) -> str:
    """A Hub model's name with its commit, which cannot move. Any other name is returned as it is."""
    return at_revision(name, revision) if is_hub_name(name) and isinstance(revision, str) else name


def require_weights_fit(base: StoredModel, config: Model) -> None:
    """Every weight of the base must have its place. Weights that the model adds, such as Linformer's, start afresh."""
    base.revision()  # this raises for a run that has no checkpoint yet
    if reason := why_unfit(base.merged_config(), config, extra_allowed=True):
        raise InputError(
            f"The config does not fit the weights of {base.name}: {reason}. "
            "Use one that sets no sizes, such as configs/finetune.gin."
        )


def require_same_tokenizer(base: StoredModel, base_tokenizer: Tokenizer, tokenizer: Tokenizer) -> None:
    if base_tokenizer.fingerprint != tokenizer.fingerprint:
        raise InputError(f"{base.name} was trained with its own tokenizer, not {tokenizer.name}. Unset Data.tokenizer.")


def report_changes(base: StoredModel, config: Model) -> None:
    """Logs each setting in which the model to be trained departs from its base."""
    base_settings = describe(base.merged_config())
    changes = [
        f"Model.{name} is {in_brief(value)}, not {in_brief(base_settings[name])}"
        for name, value in describe(config).items()
        if name not in _NOT_REPORTED and base_settings[name] not in (value, "auto")
    ]
    logger.info("Starting from %s%s.", base.name, f", but {'; '.join(changes)}" if changes else "")


def locate_base(name: str, run: Run, keep_weights: bool) -> RecordedBase | None:
    """The base of a run that has a checkpoint, now found under `name`. Returns None if that holds other weights.

    With `keep_weights`, weights that had to be read for the comparison are kept, so that they are read only once.
    """
    record = _complete_record(name, run)
    if _names_recorded_commit(name, record):
        return RecordedBase(run, record)
    if name == record["name"]:
        try:
            found = open_model(name, record["revision"])
            weights = found.weights()
        except InputError:  # the base is gone, which matters only if it is frozen and the run has no copy of it
            return RecordedBase(run, record)
    else:
        found = open_model(name)
        if isinstance(found, Run) and record["revision"] in found.saved_steps():
            found = Run(found.folder, record["revision"])
        weights = found.weights()
        record = record | {"name": name, "revision": found.revision()}
    if fingerprint(weights) != record["fingerprint"]:
        return None
    return RecordedBase(run, record, found.merged(weights) if keep_weights else None)


def warn_if_trained_further(record: StartRecord) -> None:
    base = Run.at(record["name"])
    if base.manifest_file.exists() and (step := base.latest_step()) != record["revision"]:
        logger.warning(
            "%s is now at step %s, and this run started from its step %s. For the later one, use a new --workdir.",
            base.name,
            step,
            record["revision"],
        )


def read_base(
    base: StoredModel | None, experiment: Experiment, tokenizer: Tokenizer
) -> tuple[Weights, StartRecord | None]:
    """Returns the weights that are neither drawn at random nor in a checkpoint, and the record for model.json."""
    if base is None:
        return {}, None
    if isinstance(base, RecordedBase):
        return base.weights() if experiment.freezes_base else {}, base.record
    weights = base.weights()
    record = {
        "name": experiment.training.start_from,
        "revision": base.revision(),
        "fingerprint": fingerprint(weights),
        "model": describe(base.merged_config()),
        "opens_prompts": tokenizer.opens_prompts,
        "trained_length": trained_length(base),
    }
    return base.merged(weights), record


def _names_recorded_commit(name: str, record: StartRecord) -> bool:
    """Whether `name` is the Hub name that the run was started with, or that name with or without its commit."""
    if not (is_hub_name(name) and is_hub_name(record["name"])):
        return False
    repository, _ = split_revision(record["name"])
    pinned = pinned_name(record["name"], record["revision"])
    return name in (record["name"], pinned) or (name == repository and record["name"] == pinned)


def _complete_record(name: str, run: Run) -> StartRecord:
    """The run's record of its base. Format 1 did not record the base's description, so that is looked up."""
    record = run.start_record() or {}
    if "model" in record:
        return record
    for candidate in (record["name"], name):
        try:
            return record | {"model": describe(open_model(candidate, record["revision"]).merged_config())}
        except InputError:
            continue
    own_model = (run.begun() or {})["model"]  # the base is gone, so the run's own description stands in for it
    return record | {"model": own_model | {"lora": None}}
