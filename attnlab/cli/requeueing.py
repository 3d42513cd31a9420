"""Handles pre-emption and the time limit inside a Slurm job: it lets training save, and then requeues the job.

Submitit's own handling would requeue at once on its warning signal, without a checkpoint, and would ignore SIGTERM.
"""

import dataclasses
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import submitit

from attnlab.training.signals import Stopped

CANCELLED_FILE = "cancelled"  # A sweep creates this file in the logs' folder when it cancels its jobs.
# A job gives up after this many time limits in a row have come outside the training loop, since it would never finish.
MAX_IDLE_TIMEOUTS = 10


class _Preempted(BaseException):
    """A signal came before or after the training loop, where there is nothing to save."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@dataclasses.dataclass
class Requeueing(submitit.helpers.Checkpointable):
    """Wraps a job so that it is requeued when a signal stops it. Submitit pickles its fields at each requeue."""

    job: Callable[[], str | None]
    idle_timeouts: int = 0

    def __call__(self) -> str | None:
        # Slurm sends this signal shortly before the time limit, and SIGTERM on pre-emption.
        warning = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        submitits_handler: Any = signal.getsignal(warning)
        try:
            try:
                # While the training loop runs, it has its own handlers, with which it saves and then raises Stopped.
                for number in (warning, signal.SIGTERM):
                    signal.signal(number, _raise_preempted)
                return self.job()
            finally:
                for number in (warning, signal.SIGTERM):
                    signal.signal(number, signal.SIG_IGN)
        except Stopped:
            self.idle_timeouts = 0
        except _Preempted as stop:
            if stop.signal_number == warning:
                self.idle_timeouts += 1
        if self.idle_timeouts >= MAX_IDLE_TIMEOUTS:
            return "The time limit keeps ending the job while it starts or scores. Raise 'time' in Sweep.slurm."
        _requeue_and_exit(lambda: submitits_handler(warning))


def _raise_preempted(number: int, frame: object) -> None:
    raise _Preempted(number)


def _requeue_and_exit(requeue: Callable[[], None]) -> NoReturn:
    """Requeues the job and exits without a result, so that the sweep waits for as long as Slurm keeps the job."""
    environment = submitit.JobEnvironment()
    if environment.global_rank == 0 and not _was_cancelled(environment):
        try:
            requeue()
        except subprocess.SubprocessError:  # Slurm has requeued it already, or does not allow that.
            sys.exit("Error: The job was stopped, and scontrol did not requeue it. The same command resumes.")
    sys.exit(0)


def _was_cancelled(environment: submitit.JobEnvironment) -> bool:
    """Whether the job was cancelled. `scancel` sends SIGTERM too, and a requeue would bring the cancelled job back."""
    if (environment.paths.folder / CANCELLED_FILE).exists():
        return True
    return submitit.SlurmJob(environment.paths.folder, environment.job_id).state.startswith("CANCELLED")
