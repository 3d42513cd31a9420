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
    """A model on disk or on the Hub: its description, weights and tokenizer. `runs.open_model` opens one by name."""

    name: str

    @abstractmethod
    def model_config(self) -> Model:
        """The model's description, as it was stored."""

    @abstractmethod
    def weights(self) -> Weights:
        """Reads the weights into this host's memory, as float32 NumPy arrays."""

    @abstractmethod
    def tokenizer_name(self) -> str:
        """The name under which `load_tokenizer` finds the model's tokenizer."""

    @abstractmethod
    def revision(self) -> str | int | None:
        """A run's step or a Hub model's commit, with which `open_model` opens these very weights later."""

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name())

    def model(self, config: Model | None = None) -> Transformer:
        """The Flax model, on one device.

        `config` may differ from the stored description in anything that leaves the weights as they are.
        """
        # Moving the model as a pytree would give each layer its own copy of a weight that they share.
        graphdef, weights = nnx.split(self.on_host(config))
        return nnx.merge(graphdef, jax.device_put(weights))

    def on_host(self, config: Model | None = None) -> Transformer:
        """As `model`, but with NumPy weights. Use it to shard a model that is too large for one device."""
        stored = self.model_config()
        config = config or stored
        if config != stored and (reason := why_unfit(stored, config)):
            raise InputError(f"Those settings need other weights than {self.name} has: {reason}.")
        return nnx.merge(nnx.graphdef(abstract_model(config)), self.weights())

    def merged_config(self) -> Model:
        """The description that fits the weights which `merged` gives: the stored one, without LoRA."""
        return dataclasses.replace(self.model_config(), lora=None)

    def merged(self, weights: Weights) -> Weights:
        """This model's `weights`, with any LoRA adapters added into their projections."""
        lora = self.model_config().lora
        return weights if lora is None else merge_adapters(weights, lora)
