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
DEFAULT_CPUS_PER_TASK = 8
DEFAULT_MEMORY_PER_NODE = "64G"
DEFAULT_QUEUED_JOBS = 256
# A job is warned this long before its time limit, to finish a step and save. A short job gets a quarter of its time.
WARNING_SECONDS = 300

# Users know submitit by its AutoExecutor, whose names for these settings differ from those of SlurmExecutor.
_ALIASES = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node"}
_CONSTRUCTOR_SETTINGS = ("max_num_timeout", "max_pickle_size_gb", "python")
_GPU_SETTINGS = ("gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket", "num_gpus")
_MAY_BE_REQUEUED = ("NODE_FAIL", "PREEMPTED", "TIMEOUT")
_FINAL_STATES = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", *_MAY_BE_REQUEUED)


class _Watcher(SlurmInfoWatcher):
    """Polls the state of jobs.

    Submitit's own watcher takes SUSPENDED and REQUEUE_HOLD for final states, and waits for ever on a job that stays
    PREEMPTED.
    """

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode).startswith(_FINAL_STATES)

    def read_info(self, string: bytes | str) -> dict[str, dict[str, str]]:
        """Parses the output of sacct. A job that seems to have ended, but is still in squeue, counts as REQUEUED.

        That is because sacct shows the end of one attempt while the job is still saving, or is back in the queue.
        """
        jobs = super().read_info(string)
        for job_id, info in jobs.items():
            if info["State"] in _MAY_BE_REQUEUED:
                listed = subprocess.run(["squeue", "--noheader", f"--jobs={job_id}"], capture_output=True).stdout
                if listed.strip():
                    info["State"] = "REQUEUED"
        return jobs


class _Job(submitit.SlurmJob):
    watcher = _Watcher(delay_s=60)


class SlurmQueue:
    """Submits jobs to Slurm, with the same interface as `jobs.LocalQueue`.

    `settings` is `Sweep.slurm`. `slots` has an entry for each job that may be in the queue at once.
    """

    def __init__(self, logs: Path, settings: Mapping[str, Any]) -> None:
        self.logs = logs
        try:
            parameters = _parameters(settings)
            self.slots: list[int | None] = [None] * parameters.pop("array_parallelism", DEFAULT_QUEUED_JOBS)
            if not self.slots:
                raise ValueError("array_parallelism must be 1 or more.")
            construction = {name: parameters.pop(name) for name in _CONSTRUCTOR_SETTINGS if name in parameters}
            self.executor = submitit.SlurmExecutor(logs, **{"max_num_timeout": sys.maxsize, **construction})
            self.executor.job_class = _Job
            self.executor.update_parameters(**parameters)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"--slurm, with Sweep.slurm = {settings}: {error}") from error

    def submit(self, job: Callable[[], str | None], slot: int | None) -> submitit.Job:
        try:
            # Standard error is discarded, because submitit prints there the error that it also raises.
            with _outside_any_allocation(), contextlib.redirect_stderr(io.StringIO()):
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
        name = _ALIASES.get(name, name)
        given[name] = list(value) if isinstance(value, tuple) else value  # Gin gives tuples, and submitit needs lists.
    if "mem_gb" in given:
        given["mem"] = f"{round(float(given.pop('mem_gb')) * 1024)}M"
    known = {*submitit.SlurmExecutor._valid_parameters(), *_CONSTRUCTOR_SETTINGS}
    if unknown := sorted(given.keys() - known):
        raise ValueError(
            f"submitit has no setting {unknown[0]!r}. {suggest(unknown[0], known)} "
            "Any other flag of sbatch goes in 'additional_parameters'."
        )
    flags = {name.replace("-", "_"): value for name, value in dict(given.pop("additional_parameters", {})).items()}
    given["time"] = _minutes(flags.pop("time", None) or given.get("time") or DEFAULT_MINUTES)
    if "no_requeue" not in flags:
        flags["requeue"] = True  # Some clusters forbid requeueing unless it is asked for.
    parameters = _defaults(given | flags) | given | {"additional_parameters": flags}
    return {name: value for name, value in parameters.items() if value is not None}


def _minutes(limit: float | str) -> int:
    """A time limit in whole minutes, as submitit needs it. Slurm also takes M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not isinstance(limit, str):
        return math.ceil(limit)
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        raise ValueError(f"time must be a number of minutes, or such as '2-12:00:00', not {limit!r}.")
    days, _, clock = limit.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    starts_with_hours = bool(days) or len(fields) == 3
    seconds_per_unit = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(field * unit for field, unit in zip(fields, seconds_per_unit, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


def _defaults(asked: Mapping[str, Any]) -> dict[str, Any]:
    """The default for each resource that `asked` does not request in another way.

    Slurm refuses a job that asks for one resource in two ways, and it also reads variables such as SBATCH_GRES.
    """
    from_environment = {
        name.removeprefix("SBATCH_").lower(): value for name, value in os.environ.items() if name.startswith("SBATCH_")
    }
    asked = from_environment | dict(asked)
    warning_seconds = min(WARNING_SECONDS, int(asked["time"]) * 60 // 4)
    defaults: dict[str, Any] = {"job_name": "attnlab", "signal_delay_s": warning_seconds}
    generic_resources = f"{asked.get('gres')},{asked.get('tres_per_task')}"
    has_generic_gpus = any(kind in generic_resources for kind in ("gpu", "mps", "shard"))
    if asked.keys().isdisjoint(_GPU_SETTINGS) and not has_generic_gpus:
        defaults["gpus_per_node"] = asked.get("ntasks_per_node") or 1
    if asked.keys().isdisjoint(("ntasks", "ntasks_per_gpu")):
        defaults["ntasks_per_node"] = 1
    if asked.keys().isdisjoint(("cpus_per_gpu", "exclusive")):
        defaults["cpus_per_task"] = DEFAULT_CPUS_PER_TASK
    if asked.keys().isdisjoint(("mem_per_gpu", "mem_per_cpu")):
        defaults["mem"] = DEFAULT_MEMORY_PER_NODE
    return defaults


@contextlib.contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """Hides the variables of the Slurm job in which the sweep itself may run.

    The sweep's jobs would otherwise inherit that job's resources, and srun would refuse them. The variables that the
    user has set for Slurm and submitit stay.
    """
    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    set_by_user = ("SBATCH_", "SLURM_CONF", "SUBMITIT_PREEMPT_SIGNAL")
    kept = {name: value for name, value in os.environ.items() if name.startswith(set_by_user)}
    with submitit.helpers.clean_env(), submitit.helpers.environment_variables(**kept):
        yield
