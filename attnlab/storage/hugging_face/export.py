"""Writes a folder that transformers loads."""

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
from attnlab.storage.hugging_face.tensors import HEAD, prefix, tensors_of
from attnlab.storage.hugging_face.writing_config import find_base, with_full_length, write_config, write_config_over
from attnlab.storage.hugging_face.writing_tokenizer import exported_files, with_stop_ids

logger = logging.getLogger(__name__)


def export(model: Transformer, tokenizer: Tokenizer, folder: str | os.PathLike) -> str:
    """In float32, with adapters merged. The folder must be new or empty. Returns the name of the architecture."""
    folder = Path(folder).expanduser().resolve()
    settings, files = _describe(model.config, tokenizer)
    require_empty(folder)
    tensors = _tensors(model, settings["model_type"])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:  # a failure leaves no half model
        partial = Path(scratch, "model")
        files.write(partial)
        (partial / CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        try:
            safetensors.numpy.save_file(tensors, partial / WEIGHTS, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise InputError(f"Cannot write {folder}: {error}.") from error
        folder.mkdir(exist_ok=True)
        for file in sorted(partial.iterdir(), key=lambda file: file.name == CONFIG):
            file.rename(folder / file.name)
    return settings["architectures"][0]


def _describe(config: Model, tokenizer: Tokenizer) -> tuple[Settings, TokenizerFiles]:
    """An export's config.json and its tokenizer's files. The config of the model's base travels with the tokenizer."""
    portable = tokenizer.in_hugging_face_form()
    base_settings = portable.files.settings(BASE_CONFIG)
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
    if GENERATION_CONFIG not in portable.files or "eos_token_id" not in settings:
        settings = with_stop_ids(settings, portable)
    return settings, exported_files(portable, settings, has_base=base is not None)


def _tensors(model: Transformer, family: str) -> dict[str, np.ndarray]:
    lora = model.config.lora
    weights = by_path(merge_adapters(weights_of(model), lora) if lora else weights_of(model))
    tensors = {}
    for name, (paths, transposed) in tensors_of(dataclasses.replace(model.config, lora=None), family).items():
        values = np.concatenate([weights[path] for path in paths], axis=-1)
        full_name = name if name == HEAD else prefix(family) + name
        tensors[full_name] = np.ascontiguousarray(values.T if transposed else values)
    return tensors


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already holds something. Export to a new or empty folder.")
