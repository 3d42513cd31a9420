"""Work that may crash or hang, kept apart from its caller. Peers in other frameworks use this too.

Worker processes share one device. They compile side by side, and then each measures alone. Both stages have a time
limit, which does not count the wait for the device.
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
    compile_seconds: float
    run_seconds: float


class Ending(NamedTuple):
    """How a worker ended. It "hung" if it passed its own limit, and was "cut short" by its caller's deadline."""

    how: Literal["finished", "failed", "crashed", "hung", "cut short"]
    cause: str = ""
    result: Any = None
    stderr: str = ""


def usable_cores() -> int:
    """A Slurm job may use only some of its host's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_worker(
    command: Sequence[str],
    job: Any,
    limits: Limits,
    lock: Path,
    deadline: float = math.inf,
    environment: Mapping[str, str] | None = None,
) -> Ending:
    """Runs a program that calls `serve`. Workers that share a device share a `lock` file."""
    if (left := deadline - time.monotonic()) <= 0:
        return Ending("cut short", "no time was left")
    try:
        ended = subprocess.run(
            command,
            input=pickle.dumps((job, limits, str(lock))),
            env=os.environ | dict(environment or {}),
            capture_output=True,
            timeout=None if math.isinf(left) else left,
        )
    except subprocess.TimeoutExpired:
        return Ending("cut short", "no time was left")
    stderr = ended.stderr.decode(errors="replace")
    if ended.returncode == -signal.SIGALRM:
        allowed = f"{limits.compile_seconds:g} s to compile and {limits.run_seconds:g} s to run"
        return Ending("hung", f"it passed its limit of {allowed}", stderr=stderr)
    if ended.returncode < 0:
        return Ending("crashed", f"its process died of {signal.Signals(-ended.returncode).name}", stderr=stderr)
    if ended.returncode:
        return Ending("failed", last_error(stderr), stderr=stderr)
    return Ending("finished", result=json.loads(ended.stdout.splitlines()[-1]), stderr=stderr)


def serve(prepare: Callable[[Any], Callable[[], Any]]) -> None:
    """A worker's main function. `prepare(job)` compiles, and gives a function that measures and returns plain data.

    The alarm ends the process even inside a library or a driver, and that frees the device and the lock.
    """
    job, limits, lock_file = pickle.load(sys.stdin.buffer)  # written by `run_worker`, never by a model or a data set
    lock = os.open(lock_file, os.O_CREAT | os.O_RDWR)

    def stage(mode: int, seconds: float, work: Callable[[], Any]) -> Any:
        fcntl.flock(lock, mode)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        result = work()
        signal.setitimer(signal.ITIMER_REAL, 0)
        return result

    measure = stage(fcntl.LOCK_SH, limits.compile_seconds, lambda: prepare(job))
    print("\n" + json.dumps(stage(fcntl.LOCK_EX, limits.run_seconds, measure)), flush=True)
    os._exit(0)  # an orderly exit would keep the others waiting for a second or more
