"""What a run folder and a pretrained model have in common."""

import dataclasses
from abc import ABC, abstractmethod

import jax
from flax import nnx

from attnlab.data.tokenizers import Tokenizer, load_tokenizer
from attnlab.errors import InputError
from attnlab.models.build import abstract_model
from attnlab.models.config import Model
from attnlab.models.lora import merge_adapters
from attnlab.models.transformer import Transformer
from attnlab.models.weights import Weights, why_unfit


class StoredModel(ABC):
    name: str

    @abstractmethod
    def model_config(self) -> Model: ...

    @abstractmethod
    def weights(self) -> Weights:
        """As float32 NumPy arrays, in this host's memory."""

    @abstractmethod
    def tokenizer_name(self) -> str:
        """For `load_tokenizer`."""

    @abstractmethod
    def revision(self) -> str | int | None:
        """What `open_model` needs to open these very weights later."""

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name())

    def model(self, config: Model | None = None) -> Transformer:
        """On one device. `config` may differ from the stored one in anything that leaves the weights as they are."""
        return jax.device_put(self.on_host(config))

    def on_host(self, config: Model | None = None) -> Transformer:
        """The same with NumPy weights, which may be too large for one device, to be placed on a mesh."""
        stored = self.model_config()
        if config not in (None, stored) and (reason := why_unfit(stored, config or stored)):
            raise InputError(f"Those settings need other weights than {self.name} has: {reason}.")
        return nnx.merge(nnx.graphdef(abstract_model(config or stored)), self.weights())

    def merged_config(self) -> Model:
        return dataclasses.replace(self.model_config(), lora=None)

    def merged(self, weights: Weights) -> Weights:
        """This model's weights, with any adapters added into their projections."""
        lora = self.model_config().lora
        return weights if lora is None else merge_adapters(weights, lora)
