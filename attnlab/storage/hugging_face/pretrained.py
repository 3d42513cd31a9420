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
from attnlab.storage.hugging_face.tensors import HEAD, Tensor, prefix, tensors_of
from attnlab.storage.stored import StoredModel

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_OTHER_HEADS = ("v_head.", "score.", "multiple_choice_head.")  # they play no part in predicting tokens
_EMBEDDING = ("vocabulary", "embedding")
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")  # old files hold these constants too


class Pretrained(StoredModel):
    def __init__(self, name: str, on_hub: bool = False, revision: str | None = None) -> None:
        """A Hub model is pinned on opening: its weights and its tokenizer come from the commit of its config."""
        self.name, self._on_hub = name, on_hub
        self._folder = download(at_revision(name, revision) if revision else name, [CONFIG]) if on_hub else Path(name)
        self._settings = _read_json(self._folder / CONFIG)
        try:
            self._config = read_config(self._settings)
        except InputError as error:
            raise InputError(f"The {CONFIG} of {name}: {error}") from error
        if ignored := ignored_settings(self._settings):
            logger.warning(
                "The %s of %s sets %s, which only the model's own code would act on. "
                "It is read as a plain %s, as transformers reads it.",
                *(CONFIG, name, ", ".join(ignored), self._settings["model_type"]),
            )

    def model_config(self) -> Model:
        return self._config

    def tokenizer_name(self) -> str:
        return self._pinned_name() if self._on_hub else self.name

    def revision(self) -> str | None:
        return self._folder.name if self._on_hub else None  # the Hub's cache names a folder after its commit

    def tokenizer(self) -> Tokenizer:
        tokenizer = super().tokenizer().in_hugging_face_form()
        tokenizer.opens_prompts = tokenizer.template_adds_start()
        tokenizer.is_pretrained = True
        return tokenizer

    def weights(self) -> Weights:
        family, shapes = self._settings["model_type"], by_path(weight_shapes(self._config))
        wanted, spare_head = tensors_of(self._config, family), None
        weights: dict[WeightPath, np.ndarray] = {}
        for name, values in self._tensors():
            tensor = wanted.pop(name.removeprefix(prefix(family)), None)
            if tensor is None and name == HEAD:
                spare_head = values
                continue
            if tensor is None:
                raise InputError(f"{self.name} has the tensor {name}, for which its {CONFIG} leaves no place.")
            weights |= self._unpack(name, values, tensor, shapes)
        if spare_head is not None and _EMBEDDING not in weights:  # of two tied tensors, a file may hold either
            table = next(name for name, tensor in wanted.items() if tensor.paths == [_EMBEDDING])
            weights |= self._unpack(HEAD, spare_head, wanted.pop(table), shapes)
        if wanted:
            raise InputError(f"{self.name} lacks the tensor {min(wanted)}, which its {CONFIG} calls for.")
        if spare_head is not None and not np.array_equal(spare_head, weights[_EMBEDDING]):
            raise InputError(
                f"{self.name} has its own {HEAD}, though its {CONFIG} says tie_word_embeddings. "
                "Set that to false to use the tensor."
            )
        return nested(weights)

    def _unpack(
        self, name: str, values: np.ndarray, tensor: Tensor, shapes: dict[WeightPath, Any]
    ) -> dict[WeightPath, np.ndarray]:
        """The weights that one tensor holds."""
        *rows, columns = shapes[tensor.paths[0]].shape
        shape = (*rows, columns * len(tensor.paths))[:: -1 if tensor.transposed else 1]
        if values.shape != shape or not jnp.issubdtype(values.dtype, jnp.floating):
            found = f"{values.dtype}{list(values.shape)}"
            raise InputError(f"In {self.name}, {name} is {found}, and its {CONFIG} calls for floats {list(shape)}.")
        return dict(zip(tensor.paths, _widen(values, tensor.transposed, len(tensor.paths)), strict=True))

    def _pinned_name(self) -> str:
        return at_revision(self.name, self._folder.name)

    def _tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for path in self._files():
            with _reading(path), safetensors.safe_open(path, framework="numpy") as file:
                names = [name for name in file.offset_keys() if not name.startswith(_OTHER_HEADS)]
                yield from ((name, file.get_tensor(name)) for name in names if not name.endswith(_BUFFERS))

    def _files(self) -> list[Path]:
        if self._on_hub:
            download(self._pinned_name(), [WEIGHTS, INDEX])
        if (self._folder / WEIGHTS).exists():
            return [self._folder / WEIGHTS]
        if not (self._folder / INDEX).exists():
            raise InputError(f"{self.name} has no {WEIGHTS}. Pickled weights are not read, since they can run code.")
        with _reading(self._folder / INDEX):
            shards = sorted({Path(name).name for name in _read_json(self._folder / INDEX)["weight_map"].values()})
        if self._on_hub:
            download(self._pinned_name(), shards)
        return [self._folder / name for name in shards]


def _widen(values: np.ndarray, transposed: bool, pieces: int) -> list[np.ndarray]:
    return [np.ascontiguousarray(each, np.float32) for each in np.split(values.T if transposed else values, pieces, -1)]


def _read_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        return dict(json.loads(path.read_bytes()))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
