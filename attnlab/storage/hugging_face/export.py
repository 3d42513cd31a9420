"""Exports a model as a folder that transformers loads."""

import dataclasses
import json
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from attnlab.data.tokenizer_files import BASE_CONFIG, CONFIG, GENERATION_CONFIG, Settings, TokenizerFiles, token_ids
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.models.lora import merge_adapters
from attnlab.models.transformer import Transformer
from attnlab.models.weights import by_path, weights_of
from attnlab.storage.hugging_face.pretrained import WEIGHTS
from attnlab.storage.hugging_face.tensors import LM_HEAD, prefix, tensors_of
from attnlab.storage.hugging_face.writing_config import find_base, with_full_length, write_config, write_config_over
from attnlab.storage.hugging_face.writing_tokenizer import exported_files, with_stop_ids

logger = logging.getLogger(__name__)


def export(model: Transformer, tokenizer: Tokenizer, folder: str | os.PathLike) -> str:
    """Writes the model and its tokenizer to `folder`, which must be new or empty, in transformers' format.

    The weights are float32, with any LoRA adapters merged. A model that transformers has no architecture for is refused
    before anything is written. Returns the name of the architecture, such as "LlamaForCausalLM".
    """
    model.require_unstacked("An export")
    folder = Path(folder).expanduser().resolve()
    settings, tokenizer_files = _describe(model.config, tokenizer)
    require_empty(folder)
    tensors = _tensors(model, settings["model_type"])

    # All is written to a scratch folder first, so that a failure leaves no half model.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:
        partial = Path(scratch, "model")
        tokenizer_files.write(partial)
        (partial / CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        try:
            safetensors.numpy.save_file(tensors, partial / WEIGHTS, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise InputError(f"Cannot write {folder}: {error}.") from error
        folder.mkdir(exist_ok=True)
        # The config is moved last, since it is what marks a folder as a model.
        for file in sorted(partial.iterdir(), key=lambda file: file.name == CONFIG):
            file.rename(folder / file.name)
    [architecture] = settings["architectures"]
    return architecture


def _describe(config: Model, tokenizer: Tokenizer) -> tuple[Settings, TokenizerFiles]:
    """The config.json of an export, and its tokenizer's files.

    A tokenizer keeps the config.json of the model that it came with. If this model has that one's sizes, that model
    is its base, and the export keeps the base's other settings too.
    """
    hf_tokenizer = tokenizer.in_hugging_face_form()
    base_settings = hf_tokenizer.files.settings(BASE_CONFIG)
    base = find_base(config, base_settings)
    config = with_full_length(config, base, tokenizer.trained_length)
    if base:
        settings = write_config_over(config, base, base_settings)
    else:
        settings = write_config(config) | token_ids(base_settings)
    if settings["model_type"] == "qwen2" and base_settings.get("model_type") != "qwen2":
        logger.warning(
            "For Qwen2, AutoTokenizer applies Qwen's rules to any vocabulary. "
            "Load this tokenizer with PreTrainedTokenizerFast."
        )
    settings.setdefault("bos_token_id", tokenizer.start_id)
    if GENERATION_CONFIG not in hf_tokenizer.files or "eos_token_id" not in settings:
        settings = with_stop_ids(settings, hf_tokenizer)
    return settings, exported_files(hf_tokenizer, settings, has_base=base is not None)


def _tensors(model: Transformer, family: str) -> dict[str, np.ndarray]:
    """The model's weights, under the names and in the layout that this family has in transformers."""
    weights = weights_of(model)
    if model.config.lora:
        weights = merge_adapters(weights, model.config.lora)
    weights_by_path = by_path(weights)
    merged_config = dataclasses.replace(model.config, lora=None)
    tensors = {}
    for name, tensor in tensors_of(merged_config, family).items():
        values = np.concatenate([weights_by_path[path] for path in tensor.paths], axis=-1)
        full_name = name if name == LM_HEAD else prefix(family) + name
        tensors[full_name] = np.ascontiguousarray(values.T if tensor.transposed else values)
    return tensors


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already holds something. Export to a new or empty folder.")
