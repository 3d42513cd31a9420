"""A kernel is used only once it has passed on the device. Planted backends stand in for an accelerator's."""

import dataclasses
import json
import logging
import shutil
from unittest import mock

import jax
import numpy as np
import planted
import pytest
import statistics_truth
import truth
from backends import XLA
from planted import Estimating, Planted
from runs import losses, train

import attnlab
from attnlab import Causal, Dilated, Full, InputError, Prefix, Strided, Window
from attnlab.attention import backends, selection
from attnlab.attention.devices import Device, current_device
from attnlab.attention.doctor import examining, verdicts, worker
from attnlab.attention.doctor.kinds import ONE_DOCUMENT, PACKED, CallKind, usual_on
from attnlab.attention.doctor.ranking import fastest_first
from attnlab.attention.doctor.verdicts import Check, Verdict
from attnlab.attention.inputs import prepare
from attnlab.cli import kernels
from attnlab.cli.main import main
from attnlab.storage.runs import Run
from attnlab.workers import Limits

OF_THE_PROJECT = CallKind("causal", 475, 8, "float32", packed=True)
OF_THE_LIBRARY_CALL = CallKind("causal", 475, 8, "float32")


@pytest.fixture(autouse=True)
def plant(tmp_path, monkeypatch):
    """Puts backends ahead of XLA's, which has passed already and is slow. Each test has its own verdicts."""
    monkeypatch.setattr(verdicts, "cache_folder", lambda kind: tmp_path / kind)
    monkeypatch.setattr(examining, "LIMITS", Limits(compile_seconds=300, run_seconds=300))
    monkeypatch.setattr(selection, "FIRST_START_SECONDS", 600)
    monkeypatch.setattr(logging.getLogger("attnlab"), "propagate", True)
    for kind in (OF_THE_PROJECT, OF_THE_LIBRARY_CALL):
        store(backends.XLA, kind, 1e6)
    with selection.policy():
        yield lambda *planted: monkeypatch.setattr(backends, "BACKENDS", [*planted, backends.XLA])


def store(backend, kind, milliseconds):
    verdicts.remember(Check(backend, kind, current_device()), Verdict("passed", "", {ONE_DOCUMENT: milliseconds}))


def never_again():
    return mock.patch.multiple(examining, in_children=mock.Mock(side_effect=AssertionError), in_this_process=None)


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("wrong", "gave wrong results (causal, 475 tokens, head width 8, float32, packed): the dk differs"),
        ("crashes", "died of SIGABRT"),
        ("hangs", "backend hung"),
    ],
)
@pytest.mark.usefixtures("without_plots")
def test_training_finishes_on_another_backend_and_says_why(fault, why, plant, project, finished, tmp_path, capsys):
    plant(Planted(fault))
    with mock.patch.object(examining, "LIMITS", Limits(300, 1 if fault == "hangs" else 300)):
        assert train(project, tmp_path / "run") == 0
    message = capsys.readouterr().err
    assert why in message and message.count(f"pallas ({fault}) backend") == 1 and "Attention runs on xla." in message
    assert losses(tmp_path / "run") == losses(finished)
    with never_again():
        assert main(["train", *project, "--dry-run"]) == 0
    assert why in capsys.readouterr().err


@pytest.mark.usefixtures("without_plots")
def test_a_run_records_its_choice_and_keeps_it_when_the_timings_change(plant, project, tmp_path, capsys):
    first, second = Planted("first"), Planted("second")
    plant(first, second)
    for steps, times in ((2, (2, 1)), (4, (1, 2))):
        for backend, milliseconds in zip((first, second), times, strict=True):
            store(backend, OF_THE_PROJECT, milliseconds)
        assert train(project, tmp_path / "run", f"STEPS={steps}") == 0
        assert "Attention runs on pallas (second)." in capsys.readouterr().err
    recorded = Run(tmp_path / "run").manifest()["backends"][current_device().name]
    assert recorded == {str(OF_THE_PROJECT): ["pallas (second)", "pallas (first)", "xla"]}


@pytest.mark.usefixtures("without_plots")
def test_a_stored_run_keeps_its_type_where_the_default_is_another(project, finished, copy, tmp_path, capsys):
    shutil.rmtree(copy / "checkpoints" / "6")
    with mock.patch.object(Device, "has_bfloat16", True):
        assert train(project, copy) == 0 and "in float32" in capsys.readouterr().err
        assert attnlab.load(copy)[0].config.dtype == "float32"
        assert attnlab.training.plan.Plan.of(attnlab.Experiment(objective=TASK)).experiment.model.dtype == "bfloat16"
    assert losses(copy) == losses(finished)
    assert train(project, copy, "Model.dtype=bfloat16") == 1 and "Model.dtype is" in capsys.readouterr().err


TASK = attnlab.Objective(16, task=attnlab.Copy(2))


def library_call(backend="auto", **options):
    """Under `jit` and `grad`, which a check in this process must step out of."""
    q, k, v, d_out = inputs = XLA.inputs(queries=40, dim=8)
    loss = jax.jit(jax.grad(lambda k: (attnlab.attend(q, k, v, Causal(), backend=backend, **options) * d_out).sum()))
    XLA.assert_close(loss(k), truth.attention(*inputs, truth.mask(Causal(), 1, 40, 40))["dk"])


def chosen(exact_entropy=True):
    x = XLA.inputs(queries=40, dim=8)[0]
    return selection.choose("auto", prepare(x, x, x, Causal()), exact_entropy)


@pytest.mark.parametrize(
    ("fault", "why"), [("wrong", "the dk differs"), ("does not compile", "NotImplementedError: no such instruction")]
)
def test_a_library_call_checks_a_kernel_in_its_own_process_once(fault, why, plant, caplog):
    plant(Planted(fault))
    with mock.patch("subprocess.Popen", side_effect=AssertionError):
        library_call()
    assert why in caplog.text
    with selection.policy(), never_again(), pytest.raises(InputError, match=why):
        library_call("pallas")


def test_a_library_call_uses_a_kernel_that_passes(plant):
    plant(Planted())
    library_call()
    assert chosen() == Planted()


THROUGH_ENTROPY = dataclasses.replace(OF_THE_LIBRARY_CALL, entropy_gradient=True)


def test_the_entropys_gradient_is_checked_when_first_taken_and_a_kernel_that_fails_gives_way(plant, caplog):
    faulty = Planted("drops the entropy term")
    plant(faulty)
    store(faulty, OF_THE_LIBRARY_CALL, 1)
    q, k, v, d_out = XLA.inputs(queries=40, dim=8)

    def entropy(k):
        return attnlab.attend(q, k, v, Causal(), return_stats=True)[1].entropy.sum()

    with never_again():
        jax.eval_shape(entropy, k)
        jax.eval_shape(jax.grad(lambda k: attnlab.attend(q, k, v, Causal(), return_stats=True)[1].lse.sum()), k)
    expected = statistics_truth.attention(q, k, v, 0 * d_out, truth.mask(Causal(), 1, 40, 40), {"entropy": 1})
    XLA.assert_close(jax.jit(jax.grad(entropy))(k), expected["dk"])
    assert f"gave wrong results ({THROUGH_ENTROPY})" in caplog.text and chosen() == faulty


def test_a_sound_kernel_passes_the_check_of_the_entropys_gradient_and_stands_in_for_a_tuning_that_fails(plant):
    plant(Planted("tuned"), Planted(), Estimating())
    verdicts.remember(Check(Planted("tuned"), THROUGH_ENTROPY, current_device()), Verdict("wrong"))
    assert selection.for_entropy_gradient(OF_THE_LIBRARY_CALL, current_device(), Planted("tuned")) == Planted()
    repeated = examining.checks_to_repeat(OF_THE_LIBRARY_CALL, current_device())
    assert [check.backend for check in repeated if check.kind.entropy_gradient] == [Planted("tuned"), Planted()]
    assert Estimating() not in [check.backend for check in examining.checks_for(THROUGH_ENTROPY, current_device())]


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("wrong max_logit", "the max_logit differs"),
        ("wrong without statistics", "the forward output differs"),
        pytest.param("keeps every weight", "the dk differs", marks=pytest.mark.thorough),
    ],
)
def test_a_check_covers_the_largest_logit_dropout_and_both_variants_of_the_forward_pass(fault, why):
    kind = CallKind("causal", 64, 8, "float32", value_dim=4, dropout=True)
    verdict = worker.prepare(Check(Planted(fault), kind, current_device()))()
    assert verdict.outcome == "wrong" and why in verdict.cause


def test_a_value_width_and_dropout_make_kinds_with_verdicts_of_their_own():
    for change in ({"value_dim": 4}, {"dropout": True}):
        kind = dataclasses.replace(OF_THE_LIBRARY_CALL, **change)
        assert CallKind.of(kind.abstract_example(current_device())) == kind
        assert verdicts.recall(Check(backends.XLA, kind, current_device())) is None


@pytest.mark.parametrize("fault", ["sees one key too few", "wrong entropy"])
def test_a_check_finds_small_faults_in_16_bits(fault):
    kind = dataclasses.replace(OF_THE_LIBRARY_CALL, dtype="bfloat16")
    assert worker.prepare(Check(Planted(fault), kind, current_device()))().outcome == "wrong"


def test_a_check_finds_output_in_padding_rows():
    verdict = worker.prepare(Check(Planted("writes to padding"), OF_THE_PROJECT, current_device()))()
    assert verdict.outcome == "wrong" and "the output differs" in verdict.cause


def test_a_library_call_outlives_a_hang_and_does_not_risk_that_kernel_on_other_calls(plant, caplog):
    plant(Planted("hangs in compiling"))
    store(backends.XLA, dataclasses.replace(OF_THE_LIBRARY_CALL, pattern="full"), 1)
    x = XLA.inputs(queries=40, dim=8)[0]
    try:
        with mock.patch.object(examining, "LIMITS", Limits(0.1, 0.1)):
            library_call()
        with never_again():
            assert selection.choose("auto", prepare(x, x, x, Full())) == backends.XLA
    finally:
        with mock.patch.object(planted.xla, "forward", side_effect=RuntimeError):
            planted.released.set()
    assert "backend hung" in caplog.text and "hung or crashed on another kind of call" in caplog.text


def test_a_check_that_took_its_process_down_is_not_repeated_by_a_library_call(plant, caplog):
    plant(Planted())
    with mock.patch.object(worker, "prepare", side_effect=SystemExit), pytest.raises(SystemExit):
        chosen()
    with selection.policy(), never_again():
        assert chosen() == backends.XLA
    assert "its last check did not finish" in caplog.text


def test_a_child_that_cannot_have_the_device_leaves_the_check_to_its_parent(plant):
    plant(Planted())
    check = Check(Planted(), OF_THE_LIBRARY_CALL, dataclasses.replace(current_device(), name="another"))
    assert worker._prepare_for_parent(check)() is None
    no_verdicts = mock.patch.object(examining, "run_worker", return_value=examining.Ending("finished"))
    with selection.policy(in_children=True), no_verdicts:
        assert chosen() == Planted()


def test_verdicts_belong_to_one_device_and_one_set_of_libraries(monkeypatch):
    check = Check(backends.XLA, OF_THE_PROJECT, current_device())
    assert verdicts.recall(check).outcome == "passed"
    for change in ({"name": "another card"}, {"runtime": "another cuDNN"}):
        assert verdicts.recall(check._replace(device=dataclasses.replace(check.device, **change))) is None
    monkeypatch.setattr(verdicts, "software", lambda: "another driver")
    assert verdicts.recall(check) is None


def test_a_damaged_verdict_is_made_again_and_an_unwritable_cache_stops_nothing(tmp_path):
    check = Check(backends.XLA, OF_THE_PROJECT, current_device())
    for path in tmp_path.rglob("*.json"):
        path.write_text("{")
    assert verdicts.recall(check) is None
    shutil.rmtree(tmp_path / "verdicts")
    (tmp_path / "verdicts").touch()
    store(backends.XLA, OF_THE_PROJECT, 1)
    assert verdicts.recall(check).outcome == "passed"


def test_auto_takes_the_fastest_that_gives_the_statistics_asked_for(plant):
    plant(Planted("slow"), Planted("fast"), Estimating())
    for backend, milliseconds in ((Planted("slow"), 3), (Planted("fast"), 2), (Estimating(), 1)):
        store(backend, OF_THE_LIBRARY_CALL, milliseconds)
    assert (chosen(exact_entropy=True), chosen(exact_entropy=False)) == (Planted("fast"), Estimating())


@pytest.mark.parametrize(
    ("ours", "packed", "unpacked", "first"),
    [
        ((10, 2), (9, 1.8), 9, Estimating()),
        ((10, 2), (9, 3), 9, Estimating("unpacked")),
        ((10, 2), (9.9, 1.98), 9.9, Planted()),  # cuDNN's second pass on one step in ten outweighs a lead of 1%
    ],
)
def test_the_ranking_weighs_both_packings_and_the_cost_of_entropy(ours, packed, unpacked, first):
    found = {
        Planted(): Verdict("passed", "", dict(zip((ONE_DOCUMENT, PACKED), ours, strict=True))),
        Estimating(): Verdict("passed", "", dict(zip((ONE_DOCUMENT, PACKED), packed, strict=True))),
        Estimating("unpacked"): Verdict("passed", "", {ONE_DOCUMENT: unpacked}),
        Planted("wrong"): Verdict("wrong"),
    }
    assert fastest_first(found)[0] == first and len(fastest_first(found)) == 3


def test_hosts_take_the_first_hosts_order_among_what_passed_on_all(plant, caplog):
    plant(Planted("a"), Planted("b"), Planted("c"))
    for milliseconds, name in enumerate("abc", 1):
        store(Planted(name), OF_THE_LIBRARY_CALL, milliseconds)
    others = mock.patch("attnlab.sharding.hosts.gather", lambda places: np.array([[2, 1, 0, 3], places, [0, 1, -1, 2]]))
    with selection.policy(hosts_agree=True), others:
        assert chosen() == Planted("b")
    assert "pallas (c) backend has not passed on every host" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "length", "options", "expected"),
    [
        (Causal(), 20_480, {}, "causal, 32768 tokens"),
        (Window(5000), 4096, {}, "causal, 4096 tokens"),
        (Window(200), 3000, {}, "window 256, 4059 tokens"),
        (Window(1024, sinks=4), 2**20, {}, "spans 1024, 32768 tokens"),
        (Prefix(7), 256, {}, "spans, 512 tokens"),
        (Strided(16), 256, {}, "strided 16, 512 tokens"),
        (Dilated(4, 2), 256, {}, "strided 4, 512 tokens"),
        (Full(), 256, {"score_mod": lambda score, *_: -score}, "full, 512 tokens"),
    ],
)
def test_a_kinds_example_is_of_that_kind(pattern, length, options, expected):
    q, k = (jax.ShapeDtypeStruct((1, length, heads, 64), "bfloat16") for heads in (6, 2))
    kind = CallKind.of(jax.eval_shape(lambda q, k: prepare(q, k, k, pattern, **options), q, k))
    assert str(kind) == f"{expected}, head width 64, bfloat16, grouped" + ", score_mod" * bool(options)
    assert CallKind.of(kind.abstract_example(Device("gpu", "any"))) == kind


def test_the_tpu_kernel_serves_every_usual_example():
    tpu = Device("tpu", "TPU v6 lite")
    assert all(len(examining.checks_for(kind, tpu)) == 2 for kind in usual_on(tpu))


def test_the_command_checks_a_configs_calls_again_and_prints_each_verdict(plant, project, capsys):
    plant(Planted("does not compile"))
    with mock.patch.object(examining, "find_device", current_device):
        assert main(["doctor", project[0], "--json"]) == 1
    results = json.loads(capsys.readouterr().out)
    passed, failed = results["checks"]
    assert (passed["backend"], passed["chosen"], passed["kind"]) == ("xla", True, str(OF_THE_PROJECT))
    assert set(passed["milliseconds"]) == {ONE_DOCUMENT, PACKED} and not failed["milliseconds"]
    assert (failed["outcome"], failed["cause"]) == ("failed", "NotImplementedError: no such instruction")
    text = attnlab.reports.doctor.as_text(results)
    assert "chosen" in text and "pallas (does not compile): NotImplementedError: no such instruction." in text


def test_a_tpu_is_examined_once_before_the_command_takes_it(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(kernels, "cache_folder", lambda kind: tmp_path / kind)
    monkeypatch.setattr(kernels.importlib.util, "find_spec", lambda name: name == "libtpu")
    monkeypatch.setattr(examining, "find_device", lambda: Device("tpu", "TPU v6 lite", ordinal=0))
    with mock.patch.object(examining, "in_children", return_value=()) as in_children:
        for _ in range(2):
            with kernels.checked_in_children():
                pass
    [call] = in_children.call_args_list
    assert [check.backend.label for check in call.args[0]] == ["pallas", "xla"]


def test_a_sweep_leaves_the_type_to_its_jobs_until_one_arm_has_begun(project, finished, tmp_path):
    """Its own process runs on the CPU, whose float32 must not reach a GPU's job, even from a pretrained model."""

    def jobs(*flags):
        with mock.patch("attnlab.cli.sweep.run_jobs", side_effect=KeyboardInterrupt) as run_jobs:
            assert (
                main(["sweep", *project, "--set=Sweep.seeds=[0, 1]", f"--workdir={tmp_path / 'sweep'}", *flags]) == 130
            )
        return run_jobs.call_args.args[0]

    attnlab.export(*attnlab.load(finished), tmp_path / "pretrained")
    for job in jobs(f"--model={tmp_path / 'pretrained'}"):
        assert "Model.dtype = 'auto'" in job.config and job.kept_settings == {}
    shutil.copytree(finished, tmp_path / "sweep" / "base" / "seed_0")
    assert [job.kept_settings["model"]["dtype"] for job in jobs()] == ["float32", "float32"]
