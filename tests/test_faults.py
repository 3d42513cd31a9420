"""What goes wrong round a run. Each fault gets one clear message, and nothing is lost."""

import os
import shutil
import socket

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from runs import ROOT, evaluate, losses, snapshot, start, train

import attnlab
from attnlab.storage.checksums import checksum
from attnlab.storage.runs import Run


def weights(folder, step=None):
    return jax.tree.leaves(Run(folder, step).weights())


def data_files(folder):
    return [path for path in folder.rglob("d/*") if path.is_file()]


def flip_a_bit(folder):
    path = max(data_files(folder), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "files cut short": lambda folder: [os.truncate(path, path.stat().st_size // 2) for path in data_files(folder)],
    "empty files": lambda folder: [os.truncate(path, 0) for path in folder.rglob("*") if path.is_file()],
    "a missing folder": shutil.rmtree,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_reading_a_damaged_checkpoint_says_so_and_uses_the_one_before(finished, copy, capsys, damage):
    DAMAGE[damage](copy / "checkpoints" / "6" / "weights")
    before = snapshot(copy)
    capsys.readouterr()
    assert attnlab.cli.main.main(["export", f"--model={copy}", f"--out={copy.parent / 'out'}"]) == 0
    message = capsys.readouterr().err
    assert "checkpoints/6 is damaged" in message and "Using step 4" in message and snapshot(copy) == before
    np.testing.assert_equal(weights(copy), weights(finished, 4))
    assert Run(copy).newest_sound_step() == 4


@pytest.mark.usefixtures("without_plots")
def test_training_goes_back_past_damaged_checkpoints_and_keeps_them(project, finished, copy, capsys):
    DAMAGE["empty files"](copy / "checkpoints" / "6")
    assert evaluate(capsys, copy)["step"] == 4
    flip_a_bit(copy / "checkpoints" / "4" / "optimizer")
    assert train(project, copy) == 0
    assert "Using step 2" in capsys.readouterr().err and losses(copy) == losses(finished)
    np.testing.assert_equal(weights(copy, 6), weights(finished))
    assert sorted(path.name[0] for path in (copy / "checkpoints-damaged").iterdir()) == ["4", "6"]


def test_with_no_sound_checkpoint_nothing_is_touched(project, copy, capsys):
    DAMAGE["files cut short"](copy / "checkpoints")
    before = snapshot(copy)
    assert train(project, copy) == 1
    assert "No earlier one serves" in capsys.readouterr().err and snapshot(copy) == before


def flip_two_signs(words):
    words[[0, -1]] ^= np.uint32(1 << 31)


def swap_two_words(words):
    words[[0, -1]] = words[[-1, 0]]


@pytest.mark.parametrize("change", [flip_two_signs, swap_two_words])
def test_changes_that_cancel_in_a_plain_sum_are_caught(change, finished, monkeypatch):
    restore = ocp.StandardCheckpointHandler.restore

    def changed(*arguments, **options):
        sealed = jax.tree.map(np.array, restore(*arguments, **options))
        change(sealed["values"]["vocabulary"]["embedding"].view(np.uint32).reshape(-1))
        return sealed

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", changed)
    with pytest.raises(attnlab.InputError, match="differ from those that were saved"):
        weights(finished, 6)


def test_the_checksum_is_the_same_on_any_devices_and_sees_any_swap():
    rng = np.random.default_rng(0)
    tree = [rng.standard_normal(shape, np.float32) for shape in ((8, 3, 5), (), (8, 9000), (8, 3, 5))]
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    split = [jax.device_put(x, jax.NamedSharding(mesh, jax.P(*["x"] * (x.ndim > 0)))) for x in tree]
    assert checksum(split) == checksum(tree) != checksum([tree[3], *tree[1:3], tree[0]])
    for pair in (rng.choice(9000, 2, replace=False) for _ in range(50)):
        swapped = tree[2].copy()
        swapped[0, pair] = swapped[0, pair[::-1]]
        assert checksum([*tree[:2], swapped, tree[3]]) != checksum(tree)


@pytest.mark.usefixtures("without_plots")
def test_the_last_step_is_saved_though_a_probe_or_validation_fails(project, finished, copy, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("the probe broke")

    shutil.rmtree(copy / "checkpoints" / "6")
    monkeypatch.setattr("attnlab.evaluation.maps.MapDrawer.__call__", fail)
    assert train(project, copy) == 0 and "the probe broke" in capsys.readouterr().err
    np.testing.assert_equal(weights(copy, 6), weights(finished))

    shutil.rmtree(copy / "checkpoints" / "6")
    monkeypatch.setattr("attnlab.evaluation.scores.Scorer.__call__", fail)
    with pytest.raises(RuntimeError, match="the probe broke"):
        train(project, copy)
    np.testing.assert_equal(weights(copy, 6), weights(finished))
    assert losses(copy) == losses(finished)


@pytest.mark.usefixtures("without_plots")
def test_adapters_outlive_the_checkpoint_that_they_started_from(project, copy, tmp_path, capsys):
    flags = [*project, f"--model={copy}"]
    bindings = "Model.lora=@Lora()", "STEPS=1"
    assert train(flags, tmp_path / "adapted", *bindings) == 0
    before = weights(tmp_path / "adapted")
    assert train(project, copy, "STEPS=8", "Training.keep_checkpoints=1") == 0 and Run(copy).saved_steps() == [8]
    np.testing.assert_equal(weights(tmp_path / "adapted"), before)
    assert train(flags, tmp_path / "adapted", *bindings) == 0 and "is now at step 8" in capsys.readouterr().err
    shutil.rmtree(copy)
    assert train(flags, tmp_path / "adapted", *bindings) == 0
    np.testing.assert_equal(weights(tmp_path / "adapted"), before)


def test_a_damaged_log_is_named(project, copy, capsys):
    (copy / "metrics.jsonl").write_text("\0\0\0\n")
    assert train(project, copy, "STEPS=7") == 1 and "metrics.jsonl has a damaged line" in capsys.readouterr().err


def fails_clearly(process, *words):
    message = process.communicate()[1]
    assert process.returncode == 1 and message.count("Error:") == 1 and "Traceback" not in message, message
    assert all(word in message for word in words), message


@pytest.mark.parametrize(("room", "cause"), [(100, "Cannot write in"), (20_000, "Saving a checkpoint")])
@pytest.mark.usefixtures("without_plots")
def test_a_full_disk(project, finished, copy, room, cause):
    """A limit on each file's size stands in for one. Without -B, Python would leave truncated bytecode files behind."""
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    flags = [*project, f"--workdir={copy}", "--set=STEPS=8", "--set=CHECKPOINT_EVERY=1"]
    process = start("-B", "-c", f"{limit}; import attnlab.__main__", "train", *flags)
    fails_clearly(process, cause, str(copy), "File too large")
    np.testing.assert_equal(weights(copy), weights(finished))
    assert train(project, copy, "STEPS=8") == 0 and [step for step, _ in losses(copy)] == list(range(1, 9))


def test_a_read_only_folder_is_read_and_not_written(project, copy):
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o555)
    obeying_modes = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    before, flags = snapshot(copy), [*project, f"--workdir={copy}", "--set=STEPS=8"]
    fails_clearly(start(ROOT / "train.py", *flags, under=obeying_modes), f"Cannot write in {copy}", "Permission denied")
    reading = start("-m", "attnlab", "export", f"--model={copy}", f"--out={copy.parent / 'out'}", under=obeying_modes)
    assert reading.wait() == 0 and snapshot(copy) == before


def test_a_checkpoint_folder_with_other_files_is_refused(project, tmp_path, capsys):
    (tmp_path / "shared" / "notes").mkdir(parents=True)
    assert train(project, tmp_path / "run", f"Training.checkpoint_folder={tmp_path / 'shared'}") == 1
    assert "not attnlab's" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("flag", ["--data=owner/name", "--model=owner/name"])
def test_no_network(project, tmp_path, flag):
    with socket.socket() as closed:  # bound, and not listening
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        environment = os.environ | hub | {"HF_HOME": str(tmp_path / "hub"), "NO_PROXY": "127.0.0.1"}
        no_waiting = "import time; time.sleep = lambda _: None; import attnlab.__main__"  # between retries
        process = start("-c", no_waiting, "train", *project, flag, f"--workdir={tmp_path / 'run'}", env=environment)
        fails_clearly(process, "owner/name", "network")
    assert not (tmp_path / "run").exists()
