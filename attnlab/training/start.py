"""The base of a run: the stored model that its training starts from. A base is known by its weights, not its name."""

import dataclasses
import logging
from typing import Any, NamedTuple

from attnlab.data.locations import is_hub_name
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.evaluation.provenance import trained_length
from attnlab.models.config import COMPUTE_SETTINGS, Model
from attnlab.models.weights import Weights, why_unfit
from attnlab.storage.descriptions import describe, in_brief, rebuild
from attnlab.storage.runs import Run, StartRecord, fingerprint, open_model
from attnlab.storage.stored import StoredModel

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    weights: Weights  # those that are not drawn at random, nor in a checkpoint
    record: StartRecord | None


@dataclasses.dataclass
class RecordedBase(StoredModel):
    """The base of a run that has a checkpoint. It may since have moved, gone, or been trained further."""

    run: Run
    record: StartRecord

    def __post_init__(self) -> None:
        self.name = self.record["name"]

    def model_config(self) -> Model:
        return rebuild(self.record["model"])

    def weights(self) -> Weights:
        return self.run.frozen_weights(self.record)

    def tokenizer_name(self) -> str:
        return (self.run.begun() or {})["data"]["tokenizer"]

    def revision(self) -> str | int | None:
        return self.record["revision"]


def open_start(name: str, run: Run | None) -> StoredModel:
    """The model of that name, or for a run that has a checkpoint, the base that it recorded."""
    if run is None or (record := run.start_record()) is None:
        return open_model(name)
    return RecordedBase(run, record if "model" in record else record | {"model": _format_1_base(name, run, record)})


def require_fit(stored: StoredModel, config: Model, tokenizer: Tokenizer) -> None:
    """Every stored weight must have its place. Weights that the model adds, such as Linformer's, start afresh."""
    stored.revision()
    if reason := why_unfit(stored.merged_config(), config, extra_allowed=True):
        raise InputError(
            f"The config does not fit the weights of {stored.name}: {reason}. "
            "Use one that sets no sizes, such as configs/finetune.gin."
        )
    if stored.tokenizer().fingerprint != tokenizer.fingerprint:
        raise InputError(
            f"{stored.name} was trained with its own tokenizer, not {tokenizer.name}. Unset Data.tokenizer."
        )


def opens_prompts(stored: StoredModel | None) -> bool:
    """Whether the run's prompts get the start token. A tuned model reads them as its base does."""
    if isinstance(stored, RecordedBase):
        return stored.record.get("opens_prompts", True)  # in format 1, every run's prompts got it
    return stored is None or stored.tokenizer().opens_prompts


def report_changes(stored: StoredModel, config: Model) -> None:
    """Logs each setting in which the model to be trained departs from its base."""
    theirs = describe(stored.merged_config())
    changes = [
        f"Model.{name} is {in_brief(value)}, not {in_brief(theirs[name])}"
        for name, value in describe(config).items()
        if value != theirs[name] and name not in (*COMPUTE_SETTINGS, "dtype", "lora") and theirs[name] != "auto"
    ]
    logger.info("Starting from %s%s.", stored.name, f", but {'; '.join(changes)}" if changes else "")


def locate_base(name: str, record: StartRecord) -> StartRecord | None:
    """The record of a run's base, brought up to date with `name`. None if that holds other weights."""
    if name != record["name"]:
        found = open_model(name)
        if isinstance(found, Run) and record["revision"] in found.saved_steps():
            found = Run(found.folder, record["revision"])
        is_same = fingerprint(found.weights()) == record["fingerprint"]
        return record | {"name": name, "revision": found.revision()} if is_same else None
    if is_hub_name(name):  # the recorded commit cannot change
        return record
    try:
        weights = open_model(name, record["revision"]).weights()
    except InputError:  # it is gone, which matters only to adapters that have no copy of it
        return record
    return record if fingerprint(weights) == record["fingerprint"] else None


def warn_if_trained_further(record: StartRecord) -> None:
    base = Run.at(record["name"])
    if base.manifest_file.exists() and (step := base.latest_step()) != record["revision"]:
        logger.warning(
            "%s is now at step %s, and this run started from its step %s. For the later one, use a new --workdir.",
            base.name,
            step,
            record["revision"],
        )


def read_start(stored: StoredModel | None, name: str | None, adapted: bool) -> Start:
    if stored is None:
        return Start({}, None)
    if isinstance(stored, RecordedBase):
        return Start(stored.weights() if adapted else {}, stored.record)
    weights = stored.weights()
    record = {
        "name": name,
        "revision": stored.revision(),
        "fingerprint": fingerprint(weights),
        "model": describe(stored.merged_config()),
        "opens_prompts": opens_prompts(stored),
        "trained_length": trained_length(stored),
    }
    return Start(stored.merged(weights), record)


def _format_1_base(name: str, run: Run, record: StartRecord) -> Any:
    """Format 1 did not record the base's description. If the base is gone, the run's own stands in for it."""
    for each in (record["name"], name):
        try:
            return describe(open_model(each, record["revision"]).merged_config())
        except InputError:
            continue
    return (run.begun() or {})["model"] | {"lora": None}
