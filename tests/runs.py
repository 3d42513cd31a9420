"""Small runs through the command line."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from attnlab.cli.main import main

ROOT = Path(__file__).parents[1]
TINY = """
STEPS = 6
SEQ_LEN = 32
BATCH_SIZE = 4
LOG_EVERY = 1
CHECKPOINT_EVERY = 2
LEARNING_RATE = 1e-2
MESH = {'data': 1}
Model.layers = 1
Model.width = 16
Model.heads = 2
Optimizer.warmup_steps = 2
Training.validation_tokens = 128
"""


def make_project(folder):
    """A tiny config and a few documents. Gives the flags that name them."""
    (folder / "texts").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index in range(12):
        (folder / "texts" / f"{index}.txt").write_text(
            " ".join(rng.choice(["ant", "bee", "cat", "dog"], 20 + 5 * index))
        )
    (folder / "tiny.gin").write_text(TINY)
    return project_flags(folder)


def project_flags(folder):
    return [f"--config={folder / 'tiny.gin'}", f"--data={folder / 'texts'}"]


def sets(*bindings):
    return [f"--set={binding}" for binding in bindings]


def train(flags, workdir, *bindings):
    return main(["train", *flags, f"--workdir={workdir}", *sets(*bindings)])


def evaluate(capsys, workdir, *flags):
    capsys.readouterr()
    assert main(["eval", f"--model={workdir}", "--json", "--batch-size=11", *flags]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def start(*arguments, under=(), cwd=ROOT, **options):
    command = [*under, sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, stderr=subprocess.PIPE, text=True, **options)


def events(folder):
    sizes = {"size_guidance": {"tensors": 0}, "tensor_size_guidance": {"scalars": 0}}
    return EventAccumulator(str(folder / "tensorboard"), **sizes).Reload()


def metrics(workdir):
    path = Path(workdir, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def losses(workdir):
    return [(line["step"], line["loss"]) for line in metrics(workdir)]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
