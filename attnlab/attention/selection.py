"""Chooses a backend for a call: the fastest that has passed its check on this device, for that kind of call.

1. Each backend says whether it can serve the call.
2. The call is reduced to its kind, and each of those backends is checked on that kind unless it has a verdict already.
3. The backends that passed are ranked by their times, and the first is taken.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast, get_args

import filelock
import jax

from attnlab.attention import backends
from attnlab.attention.backends import REFERENCE, XLA, Backend, BackendName
from attnlab.attention.backends.base import KernelBackend
from attnlab.attention.devices import HOPPER, Device, device_of
from attnlab.attention.doctor import examining, verdicts
from attnlab.attention.doctor.kinds import CallKind
from attnlab.attention.doctor.ranking import fastest_first
from attnlab.attention.doctor.verdicts import Check, Verdict
from attnlab.attention.inputs import AttentionInputs
from attnlab.errors import InputError, suggest
from attnlab.sharding import hosts
from attnlab.threads import in_own_thread

logger = logging.getLogger(__name__)

FIRST_START_SECONDS = 55  # the deadline for all the checks that a command needs
# A function that is traced on a CPU may yet be lowered for an accelerator, or interpreted. So if it names a backend
# that no CPU runs, it is taken to be meant for this device.
_STAND_IN = Device("gpu", "NVIDIA H100", HOPPER)
_OUTCOME_IN_WORDS = {
    "wrong": "gave wrong results",
    "failed": "failed",
    "crashed": "crashed",
    "hung": "hung",
    "unfinished": "is unchecked",
}


@dataclasses.dataclass
class Policy:
    """How this process gets its verdicts. The defaults suit a library, which knows nothing of its caller.

    Attributes:
        in_children: missing checks run in child processes.
        hosts_agree: every host traces the same calls in the same order, so the hosts can compare their verdicts.
        preferred: for each kind of call, labels of backends in an order that overrides the timings.
        rankings: the rankings made so far.
        attempted: the checks that this process has already tried to run.
        reported: the checks whose failure it has already warned of.
    """

    in_children: bool = False
    hosts_agree: bool = False
    preferred: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    rankings: dict[tuple[Check, ...], list[Backend]] = dataclasses.field(default_factory=dict)
    attempted: set[Check] = dataclasses.field(default_factory=set)
    reported: set[Check] = dataclasses.field(default_factory=set)

    def record(self) -> dict[str, list[str]]:
        """What a later process needs as `preferred` to choose as this one has."""
        record = {kind: list(labels) for kind, labels in self.preferred.items()}
        for checks in sorted(self.rankings, key=len):  # where a kind has several rankings, the fullest is kept
            record[str(checks[0].kind)] = [backend.label for backend in self.rankings[checks]]
        return record


_policy = Policy()


@contextlib.contextmanager
def policy(**changes: Any) -> Iterator[Policy]:
    """Changes these fields of the process's `Policy` for a while. Rankings are made afresh under it."""
    global _policy
    outer = _policy
    _policy = dataclasses.replace(outer, rankings={}, attempted=set(), reported=set(), **changes)
    try:
        yield _policy
    finally:
        _policy = outer


def choose(requested: BackendName | Backend, inputs: AttentionInputs, exact_entropy: bool = True) -> Backend:
    """The backend to run, bound to its device.

    Args:
        requested: "auto", a backend's name, or a `Backend`, which is returned unchecked.
        exact_entropy: the backend must give each query's entropy, and not only each head's mean.

    Raises:
        InputError: if no backend of that name can serve the inputs, or none has passed its check.
    """
    if isinstance(requested, Backend):
        return requested
    device, able = _able(requested, inputs, exact_entropy)
    fallbacks = _fallbacks(able, inputs, device)
    checks = _checks(able, fallbacks, inputs, device)
    ranking = [*able, *fallbacks] if checks is None else _ranking(checks)
    chosen = next((backend for backend in ranking if backend in able), None)
    if chosen is None:
        failures = " ".join(_failure(check) or "" for check in checks or () if check.backend in able)
        advice = "`attnlab doctor` checks again."
        if requested != "auto":
            advice += " Use the backend 'auto'."
        raise InputError(f"No {requested!r} backend has passed on {device.name} for this call. {failures} {advice}")
    fallback = next((backend for backend in ranking if backend in fallbacks), XLA)
    return chosen.bound_to(device, fallback.bound_to(device, XLA))


def for_entropy_gradient(kind: CallKind, device: Device, chosen: KernelBackend) -> KernelBackend:
    """The backend that takes a gradient through the entropy, which is another variant of a kernel's backward pass.

    Few calls need that variant, so it is checked only when one does. The answer is the first that passes of `chosen`,
    its default tuning, and XLA.
    """
    if device.ordinal is None or chosen == XLA:
        return chosen
    checks = examining.checks_for(dataclasses.replace(kind, entropy_gradient=True), device)
    by_label = {check.backend.label: check for check in checks}
    if chosen.label not in by_label:  # a caller's own backend, or one that is being interpreted
        return chosen
    for label in (chosen.label, chosen.name):
        if label in by_label and _ranking((by_label[label],)):
            return cast(KernelBackend, by_label[label].backend.bound_to(device, XLA))
    return XLA


def needed_checks(requested: BackendName, inputs: AttentionInputs) -> tuple[Check, ...]:
    """Every check that `choose` could ask for. Like `choose`, it raises if a named backend cannot serve."""
    device, able = _able(requested, inputs, exact_entropy=False)
    return _checks(able, _fallbacks(able, inputs, device), inputs, device) or ()


def examine(checks: Iterable[Check]) -> None:
    """Runs the checks that have no verdict yet. A process attempts each check only once."""
    fresh = [check for check in dict.fromkeys(checks) if check not in _policy.attempted]
    _policy.attempted.update(fresh)
    if _policy.in_children and any(map(_lacks_verdict, fresh)):
        device = fresh[0].device
        if device.platform != "tpu":  # a TPU admits one process, and this one has it
            with _one_process_at_a_time(device):
                if missing := list(filter(_lacks_verdict, fresh)):  # another process may have run some meanwhile
                    examine_at_first_start(missing)
    for check in fresh:
        is_risky = check.backend.is_experimental or (check.backend != XLA and verdicts.has_stalled(check))
        if verdicts.recall(check) is None and not is_risky:
            logger.info("Checking the %s backend (%s).", check.backend.label, check.kind)
            examining.in_this_process(check)


def examine_at_first_start(checks: Sequence[Check]) -> None:
    """Runs checks of one device in child processes, within the time that a command may spend on them."""
    logger.info("Checking the attention kernels on %s. This takes under a minute, once.", checks[0].device.name)
    list(examining.in_children(checks, FIRST_START_SECONDS))


def require_device(requested: BackendName, device: Device) -> None:
    """Raises InputError unless the name is a backend's, and that backend runs on the device."""
    if requested not in get_args(BackendName):
        raise InputError(f"There is no backend {requested!r}. {suggest(requested, get_args(BackendName))}")
    if not any(backend.runs_on(device) for backend in _named(requested)):
        needed = " or ".join(dict.fromkeys(backend.hardware for backend in _named(requested)))
        raise InputError(f"The {requested} backend needs {needed}, not {device.name!r}. Use the backend 'auto'.")


def _named(requested: BackendName) -> list[Backend]:
    """The backends and tunings that a name stands for."""
    if requested == "auto":
        return backends.BACKENDS
    return [backend for backend in (*backends.BACKENDS, REFERENCE) if backend.name == requested]


def _able(requested: BackendName, inputs: AttentionInputs, exact_entropy: bool) -> tuple[Device, list[Backend]]:
    """The call's device, and the backends of that name which can serve the call there."""
    device = device_of(inputs.q)
    is_traced_on_a_cpu = device.platform == "cpu" and isinstance(inputs.q, jax.core.Tracer)
    if is_traced_on_a_cpu and not any(backend.runs_on(device) for backend in _named(requested)):
        device = _STAND_IN
    require_device(requested, device)

    def reason(backend: Backend) -> str | None:
        if exact_entropy and not backend.exact_entropy:
            return "gives no statistics for each query, which return_stats asks for"
        return backend.unsupported_reason(inputs, device)

    reasons = {backend: reason(backend) for backend in _named(requested) if backend.runs_on(device)}
    if all(reasons.values()):
        first_reason = next(iter(reasons.values()))
        raise InputError(f"The {requested} backend {first_reason}. Use the backend 'auto' or 'xla'.")
    return device, [backend for backend, why_not in reasons.items() if not why_not]


def _fallbacks(able: Sequence[Backend], inputs: AttentionInputs, device: Device) -> list[Backend]:
    """The backends that could be cuDNN's fallback, if `able` has a backend that needs one."""
    if all(backend.exact_entropy for backend in able):
        return []
    exact = (backend for backend in backends.BACKENDS if backend.exact_entropy and backend.runs_on(device))
    return [backend for backend in exact if not backend.unsupported_reason(inputs, device)]


def _checks(
    able: Sequence[Backend], fallbacks: Sequence[Backend], inputs: AttentionInputs, device: Device
) -> tuple[Check, ...] | None:
    """The checks of these backends, or None if only plain XLA is left or if the device is not here."""
    if device.ordinal is None or set(able) <= {XLA, REFERENCE}:
        return None
    checks = examining.checks_for(CallKind.of(inputs), device)
    return tuple(check for check in checks if check.backend in (*able, *fallbacks))


def _ranking(checks: tuple[Check, ...]) -> list[Backend]:
    """The backends that may be used, in order of preference. All the checks are of one kind of call."""
    if not checks or checks in _policy.rankings:
        return _policy.rankings.get(checks, [])
    examine(checks)
    found = {check.backend: verdicts.recall(check) or Verdict("unfinished") for check in checks}
    ranking = fastest_first(found)
    if XLA in found and found[XLA].outcome not in ("passed", "wrong"):
        ranking.append(XLA)  # it is plain XLA, as the rest of the model is, and may only have been too slow to time
    preferred = _policy.preferred.get(str(checks[0].kind), ())
    places = {label: place for place, label in enumerate(preferred)}
    ranking.sort(key=lambda backend: places.get(backend.label, len(places)))  # the others keep their order
    for check in checks:
        if check.backend not in ranking and check not in _policy.reported and (failure := _failure(check)):
            logger.warning("%s It is not used. `attnlab doctor` checks again.", failure)
            _policy.reported.add(check)
    if _policy.hosts_agree:
        ranking = _agreed(list(found), ranking)
    return _policy.rankings.setdefault(checks, ranking)


def _agreed(candidates: list[Backend], ranking: list[Backend]) -> list[Backend]:
    """The candidates that passed on every host, in the first host's order. `ranking` is this host's."""
    places = [ranking.index(backend) if backend in ranking else -1 for backend in candidates]
    by_host = in_own_thread(lambda: hosts.gather(places))
    passed_everywhere = (by_host >= 0).all(axis=0)
    agreed = [candidates[index] for index in by_host[0].argsort() if passed_everywhere[index]]
    for backend in ranking:
        if backend not in agreed:
            logger.warning("The %s backend has not passed on every host, so none uses it.", backend.label)
    return agreed


def _failure(check: Check) -> str | None:
    """The sentence that tells why a backend is not used. There is none for an untried experimental tuning."""
    verdict = verdicts.recall(check) or Verdict("unfinished", "it has hung or crashed on another kind of call")
    if verdict.outcome == "passed" or (verdict.outcome == "unfinished" and check.backend.is_experimental):
        return None
    return f"The {check.backend.label} backend {_OUTCOME_IN_WORDS[verdict.outcome]} ({check.kind}): {verdict.cause}."


def _lacks_verdict(check: Check) -> bool:
    verdict = verdicts.recall(check)
    return verdict is None or verdict.outcome == "unfinished"


@contextlib.contextmanager
def _one_process_at_a_time(device: Device) -> Iterator[None]:
    """A lock on the device's verdicts.

    The tasks of a job and the arms of a sweep start together. One runs the checks, and the others read its verdicts.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a cache that cannot be written, or a wait that outlasts any checking
            stack.enter_context(filelock.FileLock(verdicts.folder_of(device) / ".lock", 2 * FIRST_START_SECONDS))
        yield
