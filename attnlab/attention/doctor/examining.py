"""Runs checks, in child processes or in this one, and stores their verdicts."""

import concurrent.futures
import dataclasses
import functools
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from attnlab.attention import backends
from attnlab.attention.devices import Device
from attnlab.attention.doctor import verdicts, worker
from attnlab.attention.doctor.kinds import CallKind
from attnlab.attention.doctor.verdicts import Check, Verdict
from attnlab.errors import InputError, is_out_of_memory
from attnlab.threads import in_own_thread
from attnlab.workers import Ending, Limits, run_worker, usable_cores

LIMITS = Limits(compile_seconds=40, run_seconds=15)
PATIENT_LIMITS = Limits(compile_seconds=240, run_seconds=60)  # with no deadline, a slow machine is no reason to fail
_MAX_WORKERS = 12  # each holds a context on the GPU, of about half a gigabyte
_WORKER = (sys.executable, "-m", worker.__name__)


def checks_for(kind: CallKind, device: Device) -> list[Check]:
    """A check for each backend and tuning that serves the kind's example on the device."""
    return [Check(backend, kind, device) for backend in _serving(kind, device, tuple(backends.BACKENDS))]


def checks_to_repeat(kind: CallKind, device: Device) -> list[Check]:
    """The checks of `checks_for`, and any checks of the entropy's gradient that an earlier call has needed."""
    through_entropy = checks_for(dataclasses.replace(kind, entropy_gradient=True), device)
    return list(dict.fromkeys([*checks_for(kind, device), *filter(verdicts.recall, through_entropy)]))


@functools.cache
def _serving(kind: CallKind, device: Device, table: tuple[backends.Backend, ...]) -> list[backends.Backend]:
    """The backends in the table that serve the kind's example."""
    example = kind.abstract_example(device)

    def serves(backend: backends.Backend) -> bool:
        if kind.entropy_gradient and not backend.exact_entropy:
            return False
        return backend.runs_on(device) and not backend.unsupported_reason(example, device)

    return in_own_thread(lambda: list(filter(serves, table)))  # another thread is outside the caller's mesh


def in_children(checks: Sequence[Check], seconds: float = math.inf) -> Iterator[tuple[Check, Verdict | None]]:
    """Runs each check in a child process, and yields it with its verdict, or None if the child lacked the device.

    A check that the `seconds` cut short is "unfinished". Experimental tunings wait for all the others, so that they
    cannot use up the others' time by hanging.
    """
    deadline = time.monotonic() + seconds
    admits_one_process = any(check.device.platform == "tpu" for check in checks)
    workers = 1 if admits_one_process else min(usable_cores(), _MAX_WORKERS)
    limits = PATIENT_LIMITS if math.isinf(seconds) else LIMITS
    with tempfile.TemporaryDirectory() as scratch:

        def examine(check: Check) -> Verdict | None:
            lock = Path(scratch, "device.lock")
            ending = run_worker(_WORKER, check, limits, lock, deadline, _environment(check.device))
            verdict = _verdict_of(ending)
            if verdict and ending.how == "cut short":  # a later process is to try again
                verdicts.note(check, verdict)
            elif verdict:
                verdicts.remember(check, verdict)
            return verdict

        pool = concurrent.futures.ThreadPoolExecutor(workers)
        try:
            for experimental in (False, True):
                wave = [check for check in checks if check.backend.is_experimental == experimental]
                yield from zip(wave, pool.map(examine, wave), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)


def in_this_process(check: Check) -> None:
    """Runs a check in a thread of this process.

    A crash would end the process before it could store a verdict. So "unfinished" is stored first, and then replaced.
    """
    verdicts.remember(check, Verdict("unfinished", "its last check did not finish"))

    def examine() -> Verdict:
        local = jax.local_devices(backend=check.device.platform)
        device = next(each for each in local if (each.local_hardware_id or 0) == check.device.ordinal)
        with jax.default_device(device):
            return worker.prepare(check)()

    seconds = LIMITS.compile_seconds + LIMITS.run_seconds
    try:
        verdict = in_own_thread(examine, seconds)
    except TimeoutError:
        verdict = Verdict("hung", f"it passed its limit of {seconds:g} s")
    except Exception as error:  # compilers and drivers raise many types
        first_line, _, _ = str(error).strip().partition("\n")
        cause = f"{type(error).__name__}: {first_line}"
        if is_out_of_memory(error):  # that is no fault of the backend's, so a later process tries again
            verdicts.forget(check)
            verdicts.note(check, Verdict("unfinished", cause))
            return
        verdict = Verdict("failed", cause)
    verdicts.remember(check, verdict)


def find_device() -> Device:
    """This machine's device. A child process finds it, so that this one leaves the device free for the checks."""
    with tempfile.TemporaryDirectory() as scratch:
        ending = run_worker(_WORKER, None, PATIENT_LIMITS, Path(scratch, "device.lock"), environment=_environment(None))
    if ending.how != "finished":
        raise InputError(f"JAX cannot start on this machine's device: {ending.cause}")
    return Device(**ending.result)


def _verdict_of(ending: Ending) -> Verdict | None:
    """The verdict from how a child ended, or None if it could not use the device."""
    if ending.how == "finished":
        return ending.result and Verdict(**ending.result)
    if ending.how == "cut short":
        return Verdict("unfinished", "no time was left to check it")
    if ending.how != "hung" and is_out_of_memory(RuntimeError(ending.stderr)):  # the parent holds most of the memory
        return None
    return Verdict(ending.how, ending.cause)


def _environment(device: Device | None) -> dict[str, str]:
    """The variables under which a child takes one device, takes memory only as needed, and joins no other host."""
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_VISIBLE_CHIPS": "0",
    }
    if device is not None and device.platform == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        ordinal = device.ordinal or 0
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[ordinal] if visible else str(ordinal)
    return environment
