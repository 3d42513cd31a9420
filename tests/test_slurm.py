"""Sweeps on Slurm, with shell scripts in place of its programs."""

import contextlib
import os
import re
import signal
import socket
import sys

import pytest
from runs import ROOT, make_project, metrics, sets

from attnlab import InputError
from attnlab.cli import jobs, requeueing, slurm
from attnlab.cli.main import main
from attnlab.storage.runs import Run
from attnlab.training.signals import Stopped, stop_requests

# The job's state is in a file. As under Slurm, it is FAILED if the script ends and nothing has requeued the job.
PROGRAMS = {
    "sbatch": 'cp "$1" script; env > environment; attempt &>/dev/null & echo "Submitted batch job 7"',
    "attempt": "while echo RUNNING > state; SLURM_JOB_ID=7 bash script; grep -q REQUEUED state; do :; done\n"
    "grep -q RUNNING state && echo FAILED > state",
    "srun": f'log=${{3/\\%j/7}}; while [ "$1" != "{sys.executable}" ]; do shift; done\n'
    'log=${log/\\%t/0}; exec "$@" >> "$log" 2>> "${log%out}err"',
    "sacct": 'echo "JobID|State|NodeList"; echo "7|$(cat state)|host"',
    "scontrol": 'echo "$@" >> calls; echo REQUEUED > state',
    "scancel": 'echo cancel "$@" >> calls',
    "squeue": "",
}


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        for name, body in PROGRAMS.items():
            self.install(name, body)

    def install(self, name, body):
        (self.folder / name).write_text(f'#!/bin/bash\ncd "{self.folder}"\n{body}\n')
        (self.folder / name).chmod(0o755)

    def read(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

    def run(self, job, **settings):
        [(_, reason)] = jobs.run_jobs([job], self.folder / "logs", settings)
        return reason

    def submit(self, **settings):
        """To a queue that never starts it. Gives the job's handle, and the flags of its batch script."""
        self.install("attempt", "echo PENDING > state")
        handle = slurm.SlurmQueue(self.folder / "logs", settings).submit(print, None)
        flags = re.findall(r"^#SBATCH --([^=\n]+)=?(.*)", (self.folder / "script").read_text(), re.MULTILINE)
        assert len(dict(flags)) == len(flags)
        return handle, dict(flags)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(slurm._Job, "watcher", slurm._Watcher(delay_s=0))
    monkeypatch.setattr(slurm._Job, "_results_timeout_s", 0)
    return Cluster(tmp_path)


def test_a_job_goes_through_sbatch(cluster):
    assert cluster.run(lambda: os.environ["SLURM_JOB_ID"], partition="long") == "7"
    assert "#SBATCH --partition=long" in cluster.read("script")


DEFAULTS = {"gpus-per-node": "1", "cpus-per-task": "8", "mem": "64G", "time": "1440", "signal": "USR2@300"}


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({}, {"requeue": "", "ntasks-per-node": "1"}),
        ({"gres": "gpu:h100:2"}, {"gres": "gpu:h100:2", "gpus-per-node": None}),
        ({"gres": "scratch:100G"}, {"gres": "scratch:100G"}),
        ({"gpus_per_task": 2, "cpus_per_gpu": 4}, {"gpus-per-task": "2", "gpus-per-node": None, "cpus-per-task": None}),
        (
            {"additional_parameters": {"gpus": 1, "mem-per-gpu": "9G"}},
            {"gpus": "1", "gpus-per-node": None, "mem": None},
        ),
        ({"additional_parameters": {"gpus-per-node": "a100:4"}}, {"gpus-per-node": "a100:4"}),
        ({"additional_parameters": {"no-requeue": True}}, {"no-requeue": "", "requeue": None}),
        ({"gpus_per_node": None, "mem_per_cpu": "2G"}, {"gpus-per-node": None, "mem": None}),
        ({"nodes": 2, "tasks_per_node": 4}, {"nodes": "2", "ntasks-per-node": "4", "gpus-per-node": "4"}),
        ({"exclusive": True}, {"exclusive": "", "cpus-per-task": None}),
        ({"timeout_min": 8, "mem_gb": 1.5}, {"time": "8", "signal": "USR2@120", "mem": "1536M"}),
        ({"slurm_qos": "low", "name": "mine", "time": "2-12"}, {"qos": "low", "job-name": "mine", "time": "3600"}),
        ({"time": "1:30:01", "max_num_timeout": 9}, {"time": "91"}),
    ],
    ids=str,
)
def test_each_resource_is_asked_for_once(cluster, settings, changes):
    _, flags = cluster.submit(**settings)
    expected = DEFAULTS | changes
    assert {name: flags.get(name) for name in expected} == expected


def test_settings_that_are_not_flags_of_sbatch(cluster):
    cluster.submit(setup=("module load cuda",), teardown=("date",), srun_args=("--mpi=none",), python="box python")
    script = "\n".join(cluster.read("script"))
    assert re.search(r"module load cuda\n.*srun .* --mpi=none box python -u .*\ndate", script, re.DOTALL)
    assert len(slurm.SlurmQueue(cluster.folder, {"array_parallelism": 3}).slots) == 3


def test_a_sweep_inside_an_allocation_passes_on_only_the_users_variables(cluster, monkeypatch):
    variables = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_CPU": "1", "SLURM_CONF": "conf", "SBATCH_GRES": "gpu:1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "gpus-per-node" not in cluster.submit()[1]
    assert {line.partition("=")[0] for line in cluster.read("environment")} & {*variables} == {
        "SLURM_CONF",
        "SBATCH_GRES",
    }
    assert variables.items() <= os.environ.items()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"partiton": "long"}, "Did you mean partition"),
        ({"time": "a day"}, "number of minutes"),
        ({"array_parallelism": 0}, "1 or more"),
        ({"setup": "module load cuda"}, "Sweep.slurm"),
    ],
)
def test_bad_settings_are_refused(cluster, settings, cause):
    with pytest.raises(InputError, match=cause):
        cluster.submit(**settings)


def test_a_job_that_sbatch_rejects_gives_slurms_message(cluster, capsys):
    cluster.install("sbatch", "echo 'sbatch: error: invalid partition specified: lnog' >&2; exit 1")
    with pytest.raises(InputError, match="sbatch: error: invalid partition specified: lnog"):
        cluster.run(print, partition="lnog")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("state", "in_queue", "ended"),
    [
        ("SUSPENDED", True, False),
        ("REQUEUE_HOLD", True, False),
        ("PREEMPTED", True, False),
        ("TIMEOUT", True, False),
        ("PREEMPTED", False, True),
        ("CANCELLED by 1000", False, True),
    ],
)
def test_a_job_has_ended_only_once_slurm_lets_go_of_it(cluster, state, in_queue, ended):
    handle, _ = cluster.submit()
    cluster.install("sacct", f"echo 'JobID|State|NodeList'; echo '7|{state}|host'")
    cluster.install("squeue", "echo 7" if in_queue else "")
    assert handle.done() == ended


def signalled_job(attempts, signals, before=lambda: None):
    """Each attempt gets the next of `signals`: a number, and whether it comes during training."""

    def job():
        with attempts.open("a") as record:
            attempt = record.tell()
            record.write(".")
        if attempt == len(signals):
            return None
        number, in_training = signals[attempt]
        before()
        if not in_training:
            signal.raise_signal(number)
        with stop_requests() as received:
            signal.raise_signal(number)
        raise Stopped(1, received[0])

    return job


def test_a_job_is_requeued_as_often_as_it_is_stopped(cluster):
    """With a limit of one minute, submitit counts each stop as a time-out."""
    signals = [(number, in_training) for number in (signal.SIGUSR2, signal.SIGTERM) for in_training in (True, False)]
    assert cluster.run(signalled_job(cluster.folder / "attempts", signals), time=1) is None
    assert cluster.read("calls") == ["requeue 7"] * 4


def test_a_job_that_never_reaches_training_is_given_up(cluster):
    def one_from_the_limit():
        requeueing.MAX_IDLE_TIMEOUTS = 2

    job = signalled_job(cluster.folder / "attempts", [(signal.SIGUSR2, False)] * 3, one_from_the_limit)
    assert "Raise 'time'" in cluster.run(job) and cluster.read("calls") == ["requeue 7"]


@pytest.mark.parametrize("by", ["scancel", "the sweep"])
def test_a_cancelled_job_does_not_requeue_itself(cluster, by):
    folder = cluster.folder

    def cancel():
        if by == "scancel":
            (folder / "state").write_text("CANCELLED by 1000")
        else:
            queue = slurm.SlurmQueue(next(folder.glob("logs/*")), {})
            queue.cancel(slurm.submitit.SlurmJob(queue.logs, "7"))

    assert "without a result" in cluster.run(signalled_job(folder / "attempts", [(signal.SIGTERM, True)], cancel))
    assert "requeue 7" not in cluster.read("calls")


def test_a_cluster_that_forbids_requeueing_fails_the_job_with_the_reason(cluster):
    cluster.install("scontrol", "exit 1")
    job = signalled_job(cluster.folder / "attempts", [(signal.SIGTERM, True)])
    assert "scontrol did not requeue it" in cluster.run(job)


def test_an_arm_saves_before_it_asks_to_be_requeued(project, tmp_path, monkeypatch):
    @contextlib.contextmanager
    def warned():
        with stop_requests() as received:
            signal.raise_signal(signal.SIGUSR2)
            yield received

    monkeypatch.setattr("attnlab.training.loop.stop_requests", warned)
    monkeypatch.setattr("attnlab.cli.sweep.run_jobs", lambda arms, *_: ((0, job()) for job in arms))
    with pytest.raises(Stopped, match="SIGUSR2"):
        main(["sweep", *project, f"--workdir={tmp_path}", *sets("Sweep.seeds=[0]")])
    assert Run(tmp_path / "base/seed_0").latest_step() == 1


# The first attempt of a job that imports this gets the time limit's warning just as its training loop starts.
WARNED = """
import contextlib, os, signal
from attnlab.training import loop, signals

@contextlib.contextmanager
def warned():
    with signals.stop_requests() as received:
        if not os.path.exists("calls"):
            signal.raise_signal(signal.SIGUSR2)
        yield received

if "SLURM_JOB_ID" in os.environ:
    loop.stop_requests = warned
"""


@pytest.mark.thorough
def test_an_arm_at_its_time_limit_saves_and_goes_on_from_there(cluster, tmp_path):
    (tmp_path / "warned.py").write_text(WARNED)
    flags = [*make_project(tmp_path), f"--import={tmp_path / 'warned.py'}", f"--workdir={tmp_path / 'sweep'}"]
    assert main(["sweep", "--slurm", *flags, *sets("Sweep.seeds=[0]", "Sweep.multiples=[]")]) == 0
    run = tmp_path / "sweep/base/seed_0"
    assert "Resuming from step 1 " in next(tmp_path.glob("sweep/logs/*/*.err")).read_text()
    assert cluster.read("calls") == ["requeue 7"] and Run(run).latest_step() == 6
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.thorough
def test_an_arm_with_two_tasks_is_one_run(cluster, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    step = (
        f"JAX_COORDINATOR_ADDRESS={address} JAX_COORDINATOR_BIND_ADDRESS={address} SLURM_STEP_NODELIST=127.0.0.1 "
        "SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_PROCID=$task SLURM_LOCALID=$task"
    )
    cluster.install("task", PROGRAMS["srun"].replace("%t/0", "%t/$SLURM_PROCID"))
    cluster.install("srun", f'for task in 0 1; do {step} task "$@" & done; wait')
    (tmp_path / "warned.py").write_text(WARNED)
    flags = [*make_project(tmp_path), f"--import={tmp_path / 'warned.py'}", f"--workdir={tmp_path / 'sweep'}"]
    settings = sets("Sweep.seeds=[0]", "Sweep.multiples=[]", "MESH={}", "Sweep.slurm={'ntasks_per_node': 2}")
    assert main(["sweep", "--slurm", *flags, *settings]) == 0
    assert "on 2 of 2 devices" in next(tmp_path.glob("sweep/logs/*/7_0_log.err")).read_text()
    assert cluster.read("calls") == ["requeue 7"]
    assert [line["step"] for line in metrics(tmp_path / "sweep/base/seed_0")] == [1, 2, 3, 4, 5, 6]
