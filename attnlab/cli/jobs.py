"""Runs a sweep's jobs, on this machine or through Slurm. A job trains and scores one run, in its own process."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import submitit

from attnlab.cli.slurm import SlurmQueue
from attnlab.errors import InputError, last_error

_UNLIMITED_MINUTES = 10**7  # Submitit needs some time limit, even for a local job.


@dataclasses.dataclass
class Job:
    """One run of a sweep. Its fields are plain data, so that a new process can unpickle it before it sets up JAX."""

    folder: Path
    config: str  # The text of a gin file.
    modules: list[str]  # The user's modules, as --import names them.
    scoring: dict[str, Any]  # The fields of `Scoring`.
    kept_settings: dict[str, dict[str, Any]]  # What the sweep's earlier runs took for "auto", by description and field.

    def __call__(self) -> str | None:
        """Trains and scores the run. Returns None, or the message of a mistake in its settings or files."""
        self.folder.mkdir(parents=True, exist_ok=True)
        # A job can outlive the sweep that started it, so the lock makes a repeated sweep's job wait for it.
        # If a Slurm job has several tasks, the first holds the lock for all.
        is_first = not _is_slurm_job() or submitit.JobEnvironment().global_rank == 0
        with filelock.FileLock(self.folder / ".job.lock") if is_first else contextlib.nullcontext():
            try:
                from attnlab.cli.cluster import leaving_on_failure
                from attnlab.cli.kernels import checked_in_children
                from attnlab.cli.process import set_up

                set_up()
                with leaving_on_failure(), checked_in_children():
                    self._run()
            except (InputError, OSError) as error:
                return str(error)
        return None

    def _run(self) -> None:
        from attnlab.cli.cluster import join_hosts
        from attnlab.cli.config import Config, read_configs
        from attnlab.cli.importing import import_module
        from attnlab.reports.comparability import following
        from attnlab.reports.sweep_results import Scoring, current_result, measure_run, write_result
        from attnlab.sharding import hosts
        from attnlab.storage.runs import Run
        from attnlab.training.loop import train

        if _is_slurm_job():
            join_hosts()
        modules = list(map(import_module, self.modules))
        with tempfile.TemporaryDirectory() as scratch:
            config_file = Path(scratch, "config.gin")
            config_file.write_text(self.config, encoding="utf-8")
            statements = [*modules, *read_configs([config_file])]
        experiment = Config(statements, workdir=self.folder).experiment()
        run = Run(self.folder)
        scoring = Scoring(**self.scoring)
        train(experiment if run.begun() else following(experiment, self.kept_settings), self.folder, self.config)
        hosts.wait_for_all("the run's files are written")
        # A job that outlived an earlier sweep may have scored the run while this one waited for the lock.
        if hosts.on_any(current_result(run, experiment, scoring) is None):
            result = measure_run(run, experiment, scoring)
            if hosts.is_leader():
                write_result(run, {"config": self.config, **result})


class LocalQueue:
    """Runs jobs on this machine: one on each GPU, or one at a time if there is none.

    Each of `slots` takes one job. A slot is a GPU's number, or None for the CPU.
    """

    def __init__(self, logs: Path) -> None:
        self.executor = submitit.LocalExecutor(logs)
        self.slots: list[int | None] = [*_gpus()] or [None]

    def submit(self, job: Callable[[], str | None], slot: int | None) -> submitit.Job:
        gpus = {} if slot is None else {"gpus_per_node": 1, "visible_gpus": [slot]}
        self.executor.update_parameters(timeout_min=_UNLIMITED_MINUTES, **gpus)
        return self.executor.submit(job)

    def cancel(self, handle: submitit.Job) -> None:
        handle.cancel(check=False)


def run_jobs(jobs: Sequence[Job], logs: Path, slurm: dict[str, Any] | None) -> Iterator[tuple[int, str | None]]:
    """Runs the jobs through Slurm with the settings `slurm`, or locally if that is None.

    As each job ends, this yields its index, and the reason if it failed. Closing the iterator cancels the running jobs.
    """
    # Each call gets a new folder, because a local job's files are named after its process id, and those recur.
    logs = logs.resolve() / str(time.time_ns())
    queue = LocalQueue(logs) if slurm is None else SlurmQueue(logs, slurm)
    free_slots = list(queue.slots)
    waiting = list(enumerate(jobs))
    running: dict[int, tuple[int | None, submitit.Job]] = {}
    try:
        while waiting or running:
            while waiting and free_slots:
                index, job = waiting.pop(0)
                slot = free_slots.pop(0)
                running[index] = slot, queue.submit(job, slot)
            time.sleep(0.1)
            ended = [index for index, (_, handle) in running.items() if handle.done()]
            for index in ended:
                slot, handle = running.pop(index)
                free_slots.append(slot)
                yield index, _failure(handle)
    finally:
        for _, handle in running.values():
            queue.cancel(handle)


def _is_slurm_job() -> bool:
    """Whether Slurm runs this job. Slurm's own variables do not tell, since a local job inherits those of its sweep."""
    return os.environ.get("SUBMITIT_EXECUTOR") == "slurm"


def _gpus() -> list[int]:
    """The numbers of the visible GPUs. A child process asks JAX, so that this one takes none of their memory."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    script = "import jax; print(jax.device_count() * (jax.default_backend() == 'gpu'))"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if child.returncode:
        raise InputError(f"JAX cannot list this machine's devices: {last_error(child.stderr)}")
    count = int(child.stdout.split()[-1])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not visible:
        return list(range(count))
    names = [name.strip() for name in visible.split(",")][:count]
    if not all(map(str.isdecimal, names)):
        raise InputError(f"A local sweep needs CUDA_VISIBLE_DEVICES to list GPUs by number, not {visible}.")
    return list(map(int, names))


def _failure(handle: submitit.Job) -> str | None:
    """Why a job that has ended failed, or None. After a crash, the message names the log that has the whole error."""
    try:
        return next((reason for reason in handle.results() if reason), None)
    except RuntimeError:  # Submitit's errors all derive from this.
        tasks = map(handle.task, range(handle.num_tasks))
        task = next(task for task in tasks if task.exception())
    # With the setting `stderr_to_stdout`, there is only the one log.
    log = task.paths.stderr if task.paths.stderr.exists() else task.paths.stdout
    if task.paths.result_pickle.exists():  # It has the traceback, which may not have reached the log yet.
        return f"{last_error(str(task.exception()))} (see {log})"
    cause = last_error(log.read_text(encoding="utf-8", errors="replace")) if log.exists() else ""
    return f"It ended without a result ({handle.state}). {cause or 'It gave no reason'} (see {log})"
