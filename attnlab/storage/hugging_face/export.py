"""Writes a folder that transformers loads."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.models.lora import merge_adapters
from attnlab.models.transformer import Transformer
from attnlab.models.weights import by_path, weights_of
from attnlab.storage.hugging_face.pretrained import CONFIG, WEIGHTS
from attnlab.storage.hugging_face.tensors import HEAD, prefix, tensors_of
from attnlab.storage.hugging_face.writing_config import write_config


def export(model: Transformer, tokenizer: Tokenizer, folder: str | os.PathLike) -> str:
    """In float32, with adapters merged. The folder must be new or empty. Returns the name of the architecture."""
    folder, settings, lora = Path(folder).expanduser().resolve(), write_config(model.config), model.config.lora
    require_empty(folder)
    family, config = settings["model_type"], dataclasses.replace(model.config, lora=None)
    weights = by_path(merge_adapters(weights_of(model), lora) if lora else weights_of(model))
    tensors = {}
    for name, (paths, transposed) in tensors_of(config, family).items():
        values = np.concatenate([weights[path] for path in paths], axis=-1)
        tensors[name if name == HEAD else prefix(family) + name] = np.ascontiguousarray(
            values.T if transposed else values
        )
    settings |= {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.stop_ids[0]}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:  # a failure leaves no half model
        (partial := Path(scratch, "model")).mkdir()
        (partial / CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        try:
            safetensors.numpy.save_file(tensors, partial / WEIGHTS, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise InputError(f"Cannot write {folder}: {error}.") from error
        tokenizer.save(partial)
        folder.mkdir(exist_ok=True)
        for file in sorted(partial.iterdir(), key=lambda file: file.name == CONFIG):
            file.rename(folder / file.name)
    return settings["architectures"][0]


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already holds something. Export to a new or empty folder.")
