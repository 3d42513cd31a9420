"""Records of what a score was computed from: the model and the text."""

from collections.abc import Sequence
from typing import Any

import xxhash

from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.loading import corpora_of
from attnlab.data.synthetic import Task
from attnlab.data.tokenizers import Tokenizer
from attnlab.models.transformer import Transformer
from attnlab.models.weights import weights_of
from attnlab.storage.runs import Run, fingerprint
from attnlab.storage.stored import StoredModel

type Record = dict[str, Any]


def model_record(stored: StoredModel, model: Transformer, changes: Sequence[str] = ()) -> Record:
    """Identifies a model. `model` holds the weights read from `stored`, and `changes` are bindings that altered it."""
    return {
        "name": stored.name,
        "revision": stored.revision(),
        "fingerprint": fingerprint(weights_of(model)),
        "trained_length": trained_length(stored),
        "changes": list(changes),
    }


def trained_length(stored: StoredModel) -> int:
    """The longest context that the weights have been trained on, in this run or in the model that it started from."""
    max_length = stored.model_config().max_length
    if not isinstance(stored, Run):
        return max_length
    manifest = stored.manifest()
    own_length = manifest["objective"]["seq_len"]
    base = manifest["start"]
    if base is None:
        return own_length
    # A run of format 1 did not record its base's length, but it inherited the base's `max_length`.
    return max(own_length, base.get("trained_length", max_length))


def text_record(text: Corpus | Pairs) -> Record:
    """Identifies a text. For pairs, each fraction is that of the side where it is larger."""
    sides = corpora_of(text)
    shared = [side.shared_with_training for side in sides if side.shared_with_training is not None]
    return {
        "name": sides[0].name,
        "fingerprint": "-".join(side.fingerprint for side in sides),
        "shared_with_training": max(shared, default=None),
        "lost_share": max(side.lost_share for side in sides),
    }


def task_record(task: Task, tokenizer: Tokenizer) -> Record:
    """Identifies a task as a text. Its examples follow from its settings and the tokenizer."""
    return {
        "name": f"the task {task}",
        "fingerprint": xxhash.xxh3_128_hexdigest(f"{task} {tokenizer.fingerprint}".encode()),
        "shared_with_training": None,
        "lost_share": 0.0,
    }
