"""Inside a Slurm job: on pre-emption or at the time limit, lets training save, and then requeues the job.

submitit would requeue at once on its warning signal, without a checkpoint, and would ignore SIGTERM.
"""

import dataclasses
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import submitit

from attnlab.training.signals import Stopped

CANCELLED_FILE = "cancelled"  # in the logs' folder, once the sweep has cancelled its jobs
MAX_IDLE_TIMEOUTS = 10  # time limits in a row that find the job starting or scoring. It would then never finish


class _Preempted(BaseException):
    """A signal came before or after the training loop, where there is nothing to save."""


@dataclasses.dataclass
class Requeueing(submitit.helpers.Checkpointable):
    """submitit stores these fields again at each requeue."""

    job: Callable[[], str | None]
    idle_timeouts: int = 0

    def __call__(self) -> str | None:
        warning = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        submitits_handler: Any = signal.getsignal(warning)
        try:
            try:
                for number in (warning, signal.SIGTERM):
                    signal.signal(number, _raise_preempted)  # the training loop has its own, and then raises Stopped
                return self.job()
            finally:
                for number in (warning, signal.SIGTERM):
                    signal.signal(number, signal.SIG_IGN)
        except Stopped:
            self.idle_timeouts = 0
        except _Preempted as stop:
            self.idle_timeouts += stop.args[0] == warning
        if self.idle_timeouts >= MAX_IDLE_TIMEOUTS:
            return "The time limit keeps ending the job while it starts or scores. Raise 'time' in Sweep.slurm."
        _requeue_and_exit(lambda: submitits_handler(warning))


def _raise_preempted(number: int, frame: object) -> None:
    raise _Preempted(number)


def _requeue_and_exit(requeue: Callable[[], None]) -> NoReturn:
    """It leaves no result, so the sweep goes on waiting for as long as Slurm keeps the job."""
    environment = submitit.JobEnvironment()
    if environment.global_rank == 0 and not _was_cancelled(environment):
        try:
            requeue()
        except subprocess.SubprocessError:  # Slurm has requeued it already, or does not allow that
            sys.exit("Error: The job was stopped, and scontrol did not requeue it. The same command resumes.")
    sys.exit(0)


def _was_cancelled(environment: submitit.JobEnvironment) -> bool:
    """scancel sends SIGTERM too, and a requeue would bring the cancelled job back."""
    if (environment.paths.folder / CANCELLED_FILE).exists():
        return True
    return submitit.SlurmJob(environment.paths.folder, environment.job_id).state.startswith("CANCELLED")
