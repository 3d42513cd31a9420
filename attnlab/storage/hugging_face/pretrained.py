"""A model that transformers wrote, from a folder or the Hub. Only JSON and safetensors are read."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from attnlab.data.locations import at_revision, download
from attnlab.data.tokenizer_files import CONFIG
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.weights import WeightPath, Weights, by_path, nested, weight_shapes
from attnlab.storage.hugging_face.reading_config import ignored_settings, read_config
from attnlab.storage.hugging_face.tensors import EMBEDDING_PATH, LM_HEAD, Tensor, prefix, tensors_of
from attnlab.storage.stored import StoredModel

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_OTHER_HEADS = ("v_head.", "score.", "multiple_choice_head.")  # These play no part in predicting tokens.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")  # Old files hold these constants too.


class Pretrained(StoredModel):
    """A model in transformers' format: in the folder `name` or, with `on_hub`, in that repository.

    A Hub model is pinned to one commit on opening, so its weights and tokenizer come from the commit of its config.
    """

    def __init__(self, name: str, on_hub: bool = False, revision: str | None = None) -> None:
        self.name = name
        self._on_hub = on_hub
        if on_hub:
            self._folder = download(at_revision(name, revision) if revision else name, [CONFIG])
        else:
            self._folder = Path(name)
        self._settings = _read_json(self._folder / CONFIG)
        try:
            self._config = read_config(self._settings)
        except InputError as error:
            raise InputError(f"The {CONFIG} of {name}: {error}") from error
        if ignored := ignored_settings(self._settings):
            logger.warning(
                "The %s of %s sets %s, which only the model's own code would act on. "
                "It is read as a plain %s, as transformers reads it.",
                CONFIG,
                name,
                ", ".join(ignored),
                self._settings["model_type"],
            )

    def model_config(self) -> Model:
        return self._config

    def tokenizer_name(self) -> str:
        return self._pinned_name() if self._on_hub else self.name

    def revision(self) -> str | None:
        return self._folder.name if self._on_hub else None  # The Hub's cache names a folder after its commit.

    def tokenizer(self) -> Tokenizer:
        tokenizer = super().tokenizer().in_hugging_face_form()
        tokenizer.opens_prompts = tokenizer.template_adds_start()
        tokenizer.is_pretrained = True
        return tokenizer

    def weights(self) -> Weights:
        """Reads the weights. The files must hold exactly the tensors that the config calls for."""
        family = self._settings["model_type"]
        shapes = by_path(weight_shapes(self._config))
        missing = tensors_of(self._config, family)
        weights: dict[WeightPath, np.ndarray] = {}
        tied_head = None  # A file may hold an output layer even though the config ties it to the embedding.
        for name, values in self._tensors():
            tensor = missing.pop(name.removeprefix(prefix(family)), None)
            if tensor is not None:
                weights |= self._unpack(name, values, tensor, shapes)
            elif name == LM_HEAD:
                tied_head = values
            else:
                raise InputError(f"{self.name} has the tensor {name}, for which its {CONFIG} leaves no place.")

        if tied_head is not None and EMBEDDING_PATH not in weights:  # Of two tied tensors, a file may hold either.
            embedding_name = next(name for name, tensor in missing.items() if tensor.paths == [EMBEDDING_PATH])
            weights |= self._unpack(LM_HEAD, tied_head, missing.pop(embedding_name), shapes)
        if missing:
            raise InputError(f"{self.name} lacks the tensor {min(missing)}, which its {CONFIG} calls for.")
        if tied_head is not None and not np.array_equal(tied_head, weights[EMBEDDING_PATH]):
            raise InputError(
                f"{self.name} has its own {LM_HEAD}, though its {CONFIG} says tie_word_embeddings. "
                "Set that to false to use the tensor."
            )
        return nested(weights)

    def _unpack(
        self, name: str, values: np.ndarray, tensor: Tensor, shapes: dict[WeightPath, Any]
    ) -> dict[WeightPath, np.ndarray]:
        """Checks one tensor's shape and type, and returns the weights that it holds, in float32."""
        *leading_sizes, columns = shapes[tensor.paths[0]].shape
        expected_shape = [*leading_sizes, columns * len(tensor.paths)]
        if tensor.transposed:
            expected_shape.reverse()
        if list(values.shape) != expected_shape or not jnp.issubdtype(values.dtype, jnp.floating):
            found = f"{values.dtype}{list(values.shape)}"
            raise InputError(f"In {self.name}, {name} is {found}, and its {CONFIG} calls for floats {expected_shape}.")
        parts = np.split(values.T if tensor.transposed else values, len(tensor.paths), axis=-1)
        return {path: np.ascontiguousarray(part, np.float32) for path, part in zip(tensor.paths, parts, strict=True)}

    def _pinned_name(self) -> str:
        return at_revision(self.name, self._folder.name)

    def _tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """The name and the values of each tensor that a language model needs, one at a time."""
        for path in self._files():
            with _reading(path), safetensors.safe_open(path, framework="numpy") as file:
                for name in file.offset_keys():
                    if not name.startswith(_OTHER_HEADS) and not name.endswith(_BUFFERS):
                        yield name, file.get_tensor(name)

    def _files(self) -> list[Path]:
        """The safetensors files: one, or the shards that the index lists. A Hub model's are downloaded here."""
        if self._on_hub:
            download(self._pinned_name(), [WEIGHTS, INDEX])
        if (self._folder / WEIGHTS).exists():
            return [self._folder / WEIGHTS]
        if not (self._folder / INDEX).exists():
            raise InputError(f"{self.name} has no {WEIGHTS}. Pickled weights are not read, since they can run code.")
        with _reading(self._folder / INDEX):
            shard_of_tensor = _read_json(self._folder / INDEX)["weight_map"]
            # Only each file's own name is used, so that an index cannot point outside the folder.
            shards = sorted({Path(shard).name for shard in shard_of_tensor.values()})
        if self._on_hub:
            download(self._pinned_name(), shards)
        return [self._folder / name for name in shards]


def _read_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        return dict(json.loads(path.read_bytes()))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns a failure to read or parse `path` into a message that names it."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
