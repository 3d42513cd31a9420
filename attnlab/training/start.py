"""The weights that training starts from."""

from typing import Any, NamedTuple

from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.weights import Weights, misfit, weight_shapes
from attnlab.storage.runs import Run, fingerprint, frozen_weights
from attnlab.storage.stored import StoredModel


class Start(NamedTuple):
    weights: Weights  # those that are not drawn at random, nor in a checkpoint
    record: dict[str, Any] | None  # where they came from, for model.json


def require_fit(stored: StoredModel, config: Model, tokenizer: Tokenizer) -> None:
    """Every stored weight must have its place. Weights that the model adds, such as Linformer's, start afresh."""
    stored.revision()
    if reason := misfit(weight_shapes(stored.merged_config()), weight_shapes(config), extra_allowed=True):
        raise InputError(
            f"The config does not fit the weights of {stored.name}: {reason}. "
            "Use one that sets no sizes, such as configs/finetune.gin."
        )
    if stored.tokenizer().fingerprint != tokenizer.fingerprint:
        raise InputError(
            f"{stored.name} was trained with its own tokenizer, not {tokenizer.name}. Unset Data.tokenizer."
        )


def read_start(stored: StoredModel | None, name: str | None, run: Run, step: int, adapted: bool) -> Start:
    if stored is None:
        return Start({}, None)
    if step:
        record = (run.owner_of_checkpoints() or run.manifest())["start"]
        return Start(frozen_weights(record, run.name) if adapted else {}, record)
    weights, revision = stored.weights(), stored.revision()
    return Start(stored.merged(weights), {"name": name, "revision": revision, "fingerprint": fingerprint(weights)})
