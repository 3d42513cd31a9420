"""Two real processes that train together over the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import time

import numpy as np
import pytest
from runs import losses, metrics, sets, start, train

from attnlab.storage.runs import Run

SETTINGS = (
    "STEPS=400",
    "CHECKPOINT_EVERY=10",
    "Optimizer.decay=constant",
    "LEARNING_RATE=1e-3",
    "Training.validate_every=10",
)
MESH = "--set=MESH={'fsdp': 2, 'context': 2}"
# Runs one script and then another, to spare starting two more processes.
TWO_COMMANDS = """
import json, runpy, sys
commands, flags = json.loads(sys.argv[1]), sys.argv[2:]
for command in commands:
    sys.argv = [*command, *flags]
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as end:
        assert not end.code
    sys.stdout.flush()
"""


@pytest.fixture
def pair():
    started = []

    def start_pair(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"]
        options = {"env": os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}, "stdout": subprocess.PIPE}
        started.extend(start(*arguments, *flags, f"--process-id={index}", **options) for index in range(2))
        return started[-2:]

    yield start_pair
    for process in started:
        process.kill()


def wait_for(condition, processes):
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


def test_they_match_one_process_through_a_preemption_and_a_kill(pair, project, finished, tmp_path):
    folder = tmp_path / "run"
    training = [*project, f"--workdir={folder}", *sets(*SETTINGS), MESH]

    both = pair("train.py", *training)
    wait_for(lambda: len(metrics(folder)) >= 3, both)
    both[1].send_signal(signal.SIGTERM)
    messages = [process.communicate(timeout=120)[1] for process in both]
    assert [process.returncode for process in both] == [143, 143], messages
    assert "Stopped by SIGTERM" in messages[0] and "Step" not in messages[1]
    stopped_at = Run(folder).latest_step()
    assert stopped_at == metrics(folder)[-1]["step"] and len(list(folder.glob("tensorboard/*"))) == 1

    scoring = [f"--model={finished}", "--json", MESH, "--batch-size=4"]
    both = pair("-c", TWO_COMMANDS, json.dumps([["eval.py", *scoring], ["train.py", *training]]))
    wait_for(lambda: Run(folder).latest_step() > stopped_at, both)
    both[1].kill()
    steps = f"STEPS={Run(folder).latest_step() + 4}"
    assert train(project, tmp_path / "alone", *SETTINGS, steps) == 0
    assert both[0].wait(timeout=200) != 0 and train(project, folder, *SETTINGS, steps) == 0
    np.testing.assert_allclose(losses(folder), losses(tmp_path / "alone"), atol=1e-4)

    outputs = [process.communicate(timeout=120)[0] for process in both]
    [scores] = [json.loads(line) for line in outputs[0].splitlines() if line.startswith("{")]
    assert scores["loss"] == pytest.approx(metrics(finished)[-1]["validation_loss"], abs=1e-4)
    assert "loss" not in outputs[1]


@pytest.mark.thorough
def test_a_deep_model_is_made_stacked_and_saved_on_both(pair, project, tmp_path):
    settings = "Model.layers=14", "STEPS=3"
    for process in pair("train.py", *project, f"--workdir={tmp_path / 'two'}", *sets(*settings), MESH):
        messages = process.communicate(timeout=200)[1]
        assert process.returncode == 0, messages
    assert train(project, tmp_path / "one", *settings, "Model.scan_layers=False") == 0
    np.testing.assert_allclose(losses(tmp_path / "two"), losses(tmp_path / "one"), atol=1e-4)
