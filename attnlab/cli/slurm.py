"""Submits a sweep's jobs to Slurm through submitit, and follows them until they end."""

import contextlib
import io
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import submitit
from submitit.slurm.slurm import SlurmInfoWatcher

from attnlab.cli.requeueing import CANCELLED_FILE, Requeueing
from attnlab.errors import InputError, suggest

DEFAULT_MINUTES = 24 * 60
DEFAULT_CPUS = 8  # for each task
DEFAULT_MEMORY = "64G"  # on each node
WARNING_SECONDS = 300  # before the time limit: enough to finish a step and save. A short job gets a quarter of its time

_ALIASES = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node"}  # AutoExecutor's names
_CONSTRUCTOR = ("max_num_timeout", "max_pickle_size_gb", "python")
_GPU_COUNTS = ("gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket", "num_gpus")
_MAY_BE_REQUEUED = ("NODE_FAIL", "PREEMPTED", "TIMEOUT")
_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", *_MAY_BE_REQUEUED)


class _Watcher(SlurmInfoWatcher):
    """submitit's own takes SUSPENDED and REQUEUE_HOLD for ends, and waits for ever on a job that stays PREEMPTED."""

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode).startswith(_ENDED)

    def read_info(self, string: bytes | str) -> dict[str, dict[str, str]]:
        """sacct may show the end of one attempt while the job is still saving, or is back in the queue."""
        jobs = super().read_info(string)
        for job_id, info in jobs.items():
            if info["State"] in _MAY_BE_REQUEUED:
                listed = subprocess.run(["squeue", "--noheader", f"--jobs={job_id}"], capture_output=True).stdout
                info["State"] = "REQUEUED" if listed.strip() else info["State"]
        return jobs


class _Job(submitit.SlurmJob):
    watcher = _Watcher(delay_s=60)


class SlurmQueue:
    """`settings` is Sweep.slurm. `slots` has an entry for each job that may be in the queue at once."""

    def __init__(self, logs: Path, settings: Mapping[str, Any]) -> None:
        self.logs = logs
        try:
            parameters = _parameters(settings)
            self.slots: list[int | None] = [None] * parameters.pop("array_parallelism", 256)
            if not self.slots:
                raise ValueError("array_parallelism must be 1 or more.")
            construction = {name: parameters.pop(name) for name in _CONSTRUCTOR if name in parameters}
            self.executor = submitit.SlurmExecutor(logs, **{"max_num_timeout": sys.maxsize, **construction})
            self.executor.job_class = _Job
            self.executor.update_parameters(**parameters)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"--slurm, with Sweep.slurm = {settings}: {error}") from error

    def submit(self, job: Callable[[], str | None], slot: int | None) -> submitit.Job:
        try:
            with _outside_any_allocation(), contextlib.redirect_stderr(io.StringIO()):  # submitit prints it too
                return self.executor.submit(Requeueing(job))
        except RuntimeError as error:
            raise InputError(f"Slurm did not take the job. Its settings are in Sweep.slurm.\n{error}") from error

    def cancel(self, handle: submitit.Job) -> None:
        (self.logs / CANCELLED_FILE).touch()
        handle.cancel(check=False)


def _parameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by SlurmExecutor's names, with a default for each resource that they do not ask for."""
    given: dict[str, Any] = {}
    for name, value in settings.items():
        name = name.removeprefix("slurm_")
        given[_ALIASES.get(name, name)] = list(value) if isinstance(value, tuple) else value  # gin gives tuples
    if "mem_gb" in given:
        given["mem"] = f"{round(float(given.pop('mem_gb')) * 1024)}M"
    known = {*submitit.SlurmExecutor._valid_parameters(), *_CONSTRUCTOR}
    if unknown := sorted(given.keys() - known):
        raise ValueError(
            f"submitit has no setting {unknown[0]!r}. {suggest(unknown[0], known)} "
            "Any other flag of sbatch goes in 'additional_parameters'."
        )
    flags = {name.replace("-", "_"): value for name, value in dict(given.pop("additional_parameters", {})).items()}
    given["time"] = _minutes(flags.pop("time", None) or given.get("time") or DEFAULT_MINUTES)
    if "no_requeue" not in flags:
        flags["requeue"] = True  # some clusters forbid it unless it is asked for
    parameters = _defaults(given | flags) | given | {"additional_parameters": flags}
    return {name: value for name, value in parameters.items() if value is not None}


def _minutes(limit: float | str) -> int:
    """submitit needs a number. Slurm also takes M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not isinstance(limit, str):
        return math.ceil(limit)
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        raise ValueError(f"time must be a number of minutes, or such as '2-12:00:00', not {limit!r}.")
    days, _, clock = limit.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    seconds = sum(field * unit for field, unit in zip(fields, units, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


def _defaults(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Slurm refuses a job that asks for one resource in two ways. It also reads variables such as SBATCH_GRES."""
    variables = (name for name in os.environ if name.startswith("SBATCH_"))
    asked = {name.removeprefix("SBATCH_").lower(): os.environ[name] for name in variables} | dict(asked)
    warning_seconds = min(WARNING_SECONDS, int(asked["time"]) * 60 // 4)
    defaults: dict[str, Any] = {"job_name": "attnlab", "signal_delay_s": warning_seconds}
    generic_resources = f"{asked.get('gres')},{asked.get('tres_per_task')}"
    if asked.keys().isdisjoint(_GPU_COUNTS) and not any(kind in generic_resources for kind in ("gpu", "mps", "shard")):
        defaults["gpus_per_node"] = asked.get("ntasks_per_node") or 1
    if asked.keys().isdisjoint(("ntasks", "ntasks_per_gpu")):
        defaults["ntasks_per_node"] = 1
    if asked.keys().isdisjoint(("cpus_per_gpu", "exclusive")):
        defaults["cpus_per_task"] = DEFAULT_CPUS
    if asked.keys().isdisjoint(("mem_per_gpu", "mem_per_cpu")):
        defaults["mem"] = DEFAULT_MEMORY
    return defaults


@contextlib.contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """A sweep may itself run in a Slurm job. Its jobs would inherit that one's resources, and srun would refuse them.

    The variables that the user has set for Slurm and submitit stay.
    """
    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    users = ("SBATCH_", "SLURM_CONF", "SUBMITIT_PREEMPT_SIGNAL")
    kept = {name: value for name, value in os.environ.items() if name.startswith(users)}
    with submitit.helpers.clean_env(), submitit.helpers.environment_variables(**kept):
        yield
