"""Trains and scores one arm of a sweep, in its own process."""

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

_NO_TIME_LIMIT = 10**7  # minutes


@dataclasses.dataclass
class Job:
    """Plain data, so that it loads before JAX does."""

    folder: Path
    config: str
    modules: list[str]
    scoring: dict[str, Any]  # the fields of `Scoring`
    kept_settings: dict[str, dict[str, Any]]  # what the sweep's earlier runs took for "auto", by part and name

    def __call__(self) -> str | None:
        """Gives the reason if it fails."""
        self.folder.mkdir(parents=True, exist_ok=True)
        # A job can outlive the sweep that started it. Of a Slurm job's tasks, the first holds the lock for all.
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
            Path(scratch, "config.gin").write_text(self.config, encoding="utf-8")
            statements = [*modules, *read_configs([Path(scratch, "config.gin")])]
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
    """Runs one job on each GPU, or one in all if there is none. A slot is a GPU's number."""

    def __init__(self, logs: Path) -> None:
        self.executor = submitit.LocalExecutor(logs)
        self.slots: list[int | None] = [*_gpus()] or [None]

    def submit(self, job: Callable[[], str | None], slot: int | None) -> submitit.Job:
        gpus = {} if slot is None else {"gpus_per_node": 1, "visible_gpus": [slot]}
        self.executor.update_parameters(timeout_min=_NO_TIME_LIMIT, **gpus)
        return self.executor.submit(job)

    def cancel(self, handle: submitit.Job) -> None:
        handle.cancel(check=False)


def run_jobs(jobs: Sequence[Job], logs: Path, slurm: dict[str, Any] | None) -> Iterator[tuple[int, str | None]]:
    """Each job's index as it ends, with the reason if it failed."""
    logs = logs.resolve() / str(time.time_ns())  # local job ids are process ids, which recur
    queue = LocalQueue(logs) if slurm is None else SlurmQueue(logs, slurm)
    free = list(queue.slots)
    waiting = list(enumerate(jobs))
    running: dict[int, tuple[int | None, submitit.Job]] = {}
    try:
        while waiting or running:
            while waiting and free:
                index, job = waiting.pop(0)
                slot = free.pop(0)
                running[index] = slot, queue.submit(job, slot)
            time.sleep(0.1)
            for index in [index for index, (_, handle) in running.items() if handle.done()]:
                slot, handle = running.pop(index)
                free.append(slot)
                yield index, _failure(handle)
    finally:
        for _, handle in running.values():
            queue.cancel(handle)


def _is_slurm_job() -> bool:
    """A local job may also see Slurm's variables, but they describe the allocation that its sweep runs in."""
    return os.environ.get("SUBMITIT_EXECUTOR") == "slurm"


def _gpus() -> list[int]:
    """Asked of another process, since this one must leave their memory to the jobs."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    script = "import jax; print(jax.device_count() * (jax.default_backend() == 'gpu'))"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if child.returncode:
        raise InputError(f"JAX cannot list this machine's devices: {last_error(child.stderr)}")
    count = int(child.stdout.split()[-1])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))
    if not all(map(str.isdecimal, names)):
        raise InputError(f"A local sweep needs CUDA_VISIBLE_DEVICES to list GPUs by number, not {visible}.")
    return list(map(int, names))


def _failure(handle: submitit.Job) -> str | None:
    """The log that it names holds the whole error."""
    try:
        return next(filter(None, handle.results()), None)
    except RuntimeError:  # submitit's errors
        task = next(task for task in map(handle.task, range(handle.num_tasks)) if task.exception())
    log = task.paths.stderr if task.paths.stderr.exists() else task.paths.stdout  # as with stderr_to_stdout
    if task.paths.result_pickle.exists():  # it has the traceback, which may not have reached the log yet
        return f"{last_error(str(task.exception()))} (see {log})"
    cause = last_error(log.read_text(encoding="utf-8", errors="replace")) if log.exists() else ""
    return f"It ended without a result ({handle.state}). {cause or 'It gave no reason'} (see {log})"
