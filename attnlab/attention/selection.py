"""Chooses a backend for a call: the fastest that has passed its check on this device, for that kind of call."""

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

FIRST_START_SECONDS = 55  # for the checks that a command needs
# A function that is traced on a CPU may yet be lowered for an accelerator, or interpreted.
_STAND_IN = Device("gpu", "NVIDIA H100", HOPPER)
_IN_WORDS = {
    "wrong": "gave wrong results",
    "failed": "failed",
    "crashed": "crashed",
    "hung": "hung",
    "unfinished": "is unchecked",
}


@dataclasses.dataclass
class Policy:
    """How this process comes by its verdicts. The default suits a library, which knows nothing of its caller."""

    in_children: bool = False  # missing checks run in child processes
    hosts_agree: bool = False  # every host traces the same calls in the same order, so they can compare verdicts
    preferred: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # labels, for each kind of call
    rankings: dict[tuple[Check, ...], list[Backend]] = dataclasses.field(default_factory=dict)  # those made so far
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


def choose(requested: BackendName | Backend, call: AttentionInputs, exact_entropy: bool = True) -> Backend:
    """The backend to run. With `exact_entropy`, it must give each query's, and not only each head's mean."""
    if isinstance(requested, Backend):
        return requested
    device, able = _able(requested, call, exact_entropy)
    fallbacks = _fallbacks(able, call, device)
    checks = _checks(able, fallbacks, call, device)
    ranking = [*able, *fallbacks] if checks is None else _ranking(checks)
    if (chosen := next((backend for backend in ranking if backend in able), None)) is None:
        failures = " ".join(_failure(check) or "" for check in checks or () if check.backend in able)
        advice = "`attnlab doctor` checks again." + " Use the backend 'auto'." * (requested != "auto")
        raise InputError(f"No {requested!r} backend has passed on {device.name} for this call. {failures} {advice}")
    fallback = next((backend for backend in ranking if backend in fallbacks), XLA)
    return chosen.bound_to(device, fallback.bound_to(device, XLA))


def for_entropy_gradient(kind: CallKind, device: Device, chosen: KernelBackend) -> KernelBackend:
    """The backend to take a gradient through the entropy, for which a kernel's backward pass is another program.

    Few calls need it, so it is checked only when one does. If `chosen` has not passed, its default tuning is next.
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


def needed_checks(requested: BackendName, call: AttentionInputs) -> tuple[Check, ...]:
    """All that `choose` could ask for. It raises as `choose` would for a named backend that cannot serve."""
    device, able = _able(requested, call, exact_entropy=False)
    return _checks(able, _fallbacks(able, call, device), call, device) or ()


def examine(checks: Iterable[Check]) -> None:
    """Runs those that have no verdict yet. A process attempts each once."""
    fresh = [check for check in dict.fromkeys(checks) if check not in _policy.attempted]
    _policy.attempted.update(fresh)
    if _policy.in_children and any(map(_lacks_verdict, fresh)) and fresh[0].device.platform != "tpu":
        with _one_process_at_a_time(fresh[0].device):
            if missing := list(filter(_lacks_verdict, fresh)):
                logger.info(
                    "Checking the attention kernels on %s. This takes under a minute, once.", fresh[0].device.name
                )
                list(examining.in_children(missing, FIRST_START_SECONDS))
    for check in fresh:
        is_risky = check.backend.is_experimental or (check.backend != XLA and verdicts.has_stalled(check))
        if verdicts.recall(check) is None and not is_risky:
            logger.info("Checking the %s backend (%s).", check.backend.label, check.kind)
            examining.in_this_process(check)


def require_device(requested: BackendName, device: Device) -> None:
    if requested not in get_args(BackendName):
        raise InputError(f"There is no backend {requested!r}. {suggest(requested, get_args(BackendName))}")
    if not any(backend.runs_on(device) for backend in _named(requested)):
        needed = " or ".join(dict.fromkeys(backend.hardware for backend in _named(requested)))
        raise InputError(f"The {requested} backend needs {needed}, not {device.name!r}. Use the backend 'auto'.")


def _named(requested: BackendName) -> list[Backend]:
    if requested == "auto":
        return backends.BACKENDS
    return [backend for backend in (*backends.BACKENDS, REFERENCE) if backend.name == requested]


def _able(requested: BackendName, call: AttentionInputs, exact_entropy: bool) -> tuple[Device, list[Backend]]:
    """The call's device, and the backends of that name which can serve the call there."""
    device = device_of(call.q)
    is_traced_on_a_cpu = device.platform == "cpu" and isinstance(call.q, jax.core.Tracer)
    if is_traced_on_a_cpu and not any(backend.runs_on(device) for backend in _named(requested)):
        device = _STAND_IN
    require_device(requested, device)

    def reason(backend: Backend) -> str | None:
        if exact_entropy and not backend.exact_entropy:
            return "gives no statistics for each query, which return_stats asks for"
        return backend.unsupported_reason(call, device)

    reasons = {backend: reason(backend) for backend in _named(requested) if backend.runs_on(device)}
    if all(reasons.values()):
        raise InputError(f"The {requested} backend {next(iter(reasons.values()))}. Use the backend 'auto' or 'xla'.")
    return device, [backend for backend, why_not in reasons.items() if not why_not]


def _fallbacks(able: Sequence[Backend], call: AttentionInputs, device: Device) -> list[Backend]:
    """Those that could take over what one of `able` leaves undone."""
    if all(backend.exact_entropy for backend in able):
        return []
    exact = (backend for backend in backends.BACKENDS if backend.exact_entropy and backend.runs_on(device))
    return [backend for backend in exact if not backend.unsupported_reason(call, device)]


def _checks(
    able: Sequence[Backend], fallbacks: Sequence[Backend], call: AttentionInputs, device: Device
) -> tuple[Check, ...] | None:
    """None where there is no kernel to distrust, or no device to try it on."""
    if device.ordinal is None or set(able) <= {XLA, REFERENCE}:
        return None
    checks = examining.checks_for(CallKind.of(call), device)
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
    preferred = list(_policy.preferred.get(str(checks[0].kind), ()))
    ranking.sort(key=lambda backend: preferred.index(backend.label) if backend.label in preferred else len(preferred))
    for check in checks:
        if check.backend not in ranking and check not in _policy.reported and (failure := _failure(check)):
            logger.warning("%s It is not used. `attnlab doctor` checks again.", failure)
            _policy.reported.add(check)
    if _policy.hosts_agree:
        ranking = _agreed(list(found), ranking)
    return _policy.rankings.setdefault(checks, ranking)


def _agreed(candidates: list[Backend], ranking: list[Backend]) -> list[Backend]:
    """Those that passed on every host, in the first host's order."""
    places = [ranking.index(backend) if backend in ranking else -1 for backend in candidates]
    by_host = in_own_thread(lambda: hosts.gather(places))
    agreed = [candidates[index] for index in by_host[0].argsort() if (by_host[:, index] >= 0).all()]
    for backend in ranking:
        if backend not in agreed:
            logger.warning("The %s backend has not passed on every host, so none uses it.", backend.label)
    return agreed


def _failure(check: Check) -> str | None:
    """What the user is told. It is no news that an experimental tuning has not been tried."""
    verdict = verdicts.recall(check) or Verdict("unfinished", "it has hung or crashed on another kind of call")
    if verdict.outcome == "passed" or (verdict.outcome == "unfinished" and check.backend.is_experimental):
        return None
    return f"The {check.backend.label} backend {_IN_WORDS[verdict.outcome]} ({check.kind}): {verdict.cause}."


def _lacks_verdict(check: Check) -> bool:
    verdict = verdicts.recall(check)
    return verdict is None or verdict.outcome == "unfinished"


@contextlib.contextmanager
def _one_process_at_a_time(device: Device) -> Iterator[None]:
    """The tasks of a job and the arms of a sweep start together. One checks, and the others read its verdicts."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a cache that cannot be written, or a wait that outlasts any checking
            stack.enter_context(filelock.FileLock(verdicts.folder_of(device) / ".lock", 2 * FIRST_START_SECONDS))
        yield
