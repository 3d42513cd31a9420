"""Trains and scores one arm of a sweep, in its own process."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import submitit

from attnlab.errors import InputError

_NO_TIME_LIMIT = 10**7  # minutes


@dataclasses.dataclass
class Job(submitit.helpers.Checkpointable):
    """Plain data, so that it loads before JAX does. Slurm queues it again when it is pre-empted or runs out of time."""

    folder: Path
    config: str
    modules: list[str]
    scoring: dict[str, Any]

    @property
    def result_file(self) -> Path:
        return self.folder / "result.json"

    def result(self) -> dict[str, Any] | None:
        """What it found, if it has finished with these very settings."""
        stored = json.loads(self.result_file.read_bytes()) if self.result_file.exists() else {}
        return stored if (stored.get("config"), stored.get("scoring")) == (self.config, self.scoring) else None

    def __call__(self) -> str | None:
        """Gives the reason if it fails."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / ".job.lock"):  # a job can outlive the sweep that started it
            try:
                if self.result() is None:
                    self._run()
            except (InputError, OSError) as error:
                return str(error)
        return None

    def _run(self) -> None:
        from attnlab.cli.process import set_up

        set_up()
        from attnlab.cli.config import Config, read_configs
        from attnlab.cli.gin_files import import_module
        from attnlab.reports.sweep_results import measure_run
        from attnlab.reports.tables import to_json
        from attnlab.storage.runs import Run, replace_text
        from attnlab.training.loop import train

        modules = list(map(import_module, self.modules))
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "config.gin").write_text(self.config, encoding="utf-8")
            experiment = Config([*modules, *read_configs([Path(scratch, "config.gin")])]).experiment()
        train(experiment, self.folder, self.config)
        result = measure_run(Run(self.folder), experiment, **self.scoring)
        replace_text(self.result_file, to_json({"config": self.config, "scoring": self.scoring, **result}))


def run_jobs(jobs: Sequence[Job], logs: Path, slurm: dict[str, Any] | None) -> Iterator[tuple[int, str | None]]:
    """Each job's index as it ends, with the reason if it failed. Locally one runs on each GPU, or one in all."""
    logs = logs.resolve() / str(time.time_ns())  # local job ids are process ids, which recur
    executor = submitit.LocalExecutor(logs) if slurm is None else _slurm_executor(logs, slurm)
    free: list[Any] = [None] * len(jobs) if slurm is not None else [*_gpus()] or [None]
    waiting = list(enumerate(jobs))
    running: list[tuple[int, int | None, submitit.Job]] = []
    try:
        while waiting or running:
            while waiting and free:
                (index, job), gpu = waiting.pop(0), free.pop(0)
                if slurm is None:
                    gpus = {} if gpu is None else {"gpus_per_node": 1, "visible_gpus": [gpu]}
                    executor.update_parameters(timeout_min=_NO_TIME_LIMIT, **gpus)
                running.append((index, gpu, executor.submit(job)))
            time.sleep(0.1)
            for entry in [entry for entry in running if entry[2].done()]:
                running.remove(entry)
                free.append(entry[1])
                yield entry[0], _failure(entry[2])
    finally:
        for _, _, handle in running:
            handle.cancel(check=False)


def _slurm_executor(logs: Path, settings: dict[str, Any]) -> submitit.Executor:
    try:
        executor = submitit.SlurmExecutor(logs)
        executor.update_parameters(**{"job_name": "attnlab", "time": 24 * 60, "gpus_per_node": 1, **settings})
    except (RuntimeError, ValueError) as error:
        raise InputError(f"--slurm, with Sweep.slurm = {settings}: {str(error).splitlines()[0]}") from error
    return executor


def _gpus() -> list[int]:
    """Asked of another process, since this one must leave their memory to the jobs."""
    script = "import jax; print(jax.device_count() * (jax.default_backend() == 'gpu'))"
    count = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()[-1])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))
    if not all(map(str.isdecimal, names)):
        raise InputError(f"A local sweep needs CUDA_VISIBLE_DEVICES to list GPUs by number, not {visible}.")
    return list(map(int, names))


def _failure(handle: submitit.Job) -> str | None:
    try:
        return handle.result()
    except RuntimeError:  # submitit's errors
        lines = (handle.stderr() or "").strip().splitlines()
        return f"{lines[-1] if lines else 'It was killed'} (see {handle.paths.stderr})"
