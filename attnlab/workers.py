"""Runs work that may crash or hang, such as an untried kernel, in a child process called a worker.

Several workers share one device. They compile at the same time, and then each measures while the others wait. Both
stages have a time limit, which does not count the wait for the device. This module imports no JAX, so the PyTorch
benchmarks use it too.
"""

import dataclasses
import fcntl
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from attnlab.errors import last_error


@dataclasses.dataclass(frozen=True)
class Limits:
    """The time that a worker may take for each of its two stages."""

    compile_seconds: float
    run_seconds: float


class Ending(NamedTuple):
    """How a worker ended.

    It "failed" if it raised an exception, and "crashed" if a signal killed it. It "hung" if it passed its own time
    limit, and was "cut short" if its caller's deadline came first.
    """

    how: Literal["finished", "failed", "crashed", "hung", "cut short"]
    cause: str = ""
    result: Any = None
    stderr: str = ""


def usable_cores() -> int:
    """The number of CPU cores that this process may use. A Slurm job may get only some of its host's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_worker(
    command: Sequence[str],
    job: Any,
    limits: Limits,
    lock: Path,
    deadline: float = math.inf,
    environment: Mapping[str, str] | None = None,
) -> Ending:
    """Runs `command`, a program that calls `serve`, and passes `job` to it.

    Workers that share a device must be given the same `lock` file. `deadline` is a value of `time.monotonic()`, and
    `environment` has the variables to add to the worker's.
    """
    seconds_left = deadline - time.monotonic()
    if seconds_left <= 0:
        return Ending("cut short", "no time was left")
    try:
        process = subprocess.run(
            command,
            input=pickle.dumps((job, limits, str(lock))),
            env=os.environ | dict(environment or {}),
            capture_output=True,
            timeout=None if math.isinf(seconds_left) else seconds_left,
        )
    except subprocess.TimeoutExpired:
        return Ending("cut short", "no time was left")
    stderr = process.stderr.decode(errors="replace")
    if process.returncode == -signal.SIGALRM:
        allowed = f"{limits.compile_seconds:g} s to compile and {limits.run_seconds:g} s to run"
        return Ending("hung", f"it passed its limit of {allowed}", stderr=stderr)
    if process.returncode < 0:
        return Ending("crashed", f"its process died of {signal.Signals(-process.returncode).name}", stderr=stderr)
    if process.returncode:
        return Ending("failed", last_error(stderr), stderr=stderr)
    return Ending("finished", result=json.loads(process.stdout.splitlines()[-1]), stderr=stderr)


def serve(prepare: Callable[[Any], Callable[[], Any]]) -> None:
    """A worker's main function.

    `prepare(job)` compiles, and returns a function that measures. That function's result, which must be plain data,
    is printed as the last line of JSON. Each time limit is an alarm signal, which ends the process even inside a
    library or a driver, and so frees the device and the lock.
    """
    # This pickle is written by `run_worker`, and never comes from a model or a data set.
    job, limits, lock_file = pickle.load(sys.stdin.buffer)
    lock = os.open(lock_file, os.O_CREAT | os.O_RDWR)

    def run_stage(lock_mode: int, seconds: float, work: Callable[[], Any]) -> Any:
        fcntl.flock(lock, lock_mode)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        result = work()
        signal.setitimer(signal.ITIMER_REAL, 0)
        return result

    measure = run_stage(fcntl.LOCK_SH, limits.compile_seconds, lambda: prepare(job))
    result = run_stage(fcntl.LOCK_EX, limits.run_seconds, measure)
    print("\n" + json.dumps(result), flush=True)
    os._exit(0)  # An orderly exit would keep the other workers waiting for a second or more.
