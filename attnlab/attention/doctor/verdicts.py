"""What each check found, stored by device, driver and library versions."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import uuid
from pathlib import Path
from typing import Literal, NamedTuple

from attnlab.attention.backends import Backend
from attnlab.attention.devices import Device
from attnlab.attention.doctor.kinds import CallKind
from attnlab.paths import cache_folder

type Outcome = Literal["passed", "wrong", "failed", "crashed", "hung", "unfinished"]

_LIBRARIES = re.compile(r"jax|triton|libtpu|nvidia")
_DRIVER = Path("/proc/driver/nvidia/version")


class Check(NamedTuple):
    """One backend, to be tried on one kind of call on one device."""

    backend: Backend
    kind: CallKind
    device: Device


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a check found."""

    outcome: Outcome
    cause: str = ""
    milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)  # of both passes, for each packing


_noted: dict[Path, Verdict] = {}  # verdicts that hold for this process only, and have no file


def recall(check: Check) -> Verdict | None:
    """The stored verdict, or else one that this process has noted."""
    return _read(_file(check)) or _noted.get(_file(check))


def remember(check: Check, verdict: Verdict) -> None:
    """Stores a verdict for later processes. If the cache cannot be written, it is only noted."""
    path = _file(check)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{uuid.uuid4()}")  # other hosts may share the folder
        temporary.write_text(json.dumps(dataclasses.asdict(verdict)), encoding="utf-8")
        temporary.replace(path)
    except OSError:
        note(check, verdict)


def note(check: Check, verdict: Verdict) -> None:
    """Keeps a verdict for this process only."""
    _noted[_file(check)] = verdict


def forget(check: Check) -> None:
    with contextlib.suppress(OSError):
        _file(check).unlink()


def has_stalled(check: Check) -> bool:
    """Whether this backend has hung or crashed on this device, for any kind of call."""
    found = map(_read, _file(check).parent.glob("*.json"))
    return any(verdict and verdict.outcome in ("hung", "crashed", "unfinished") for verdict in found)


def folder_of(device: Device) -> Path:
    """Where the verdicts for this device and this software are stored."""
    identity = repr((device.name, device.compute_capability, device.runtime, software()))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return cache_folder("verdicts") / f"{_file_name(device.name)}-{digest}"


@functools.cache
def software() -> str:
    """A digest of what else could change a verdict: the driver, the libraries, XLA's flags and the kernels' source."""
    installed = (each for each in importlib.metadata.distributions() if _LIBRARIES.match(each.name or ""))
    digest = hashlib.sha256(repr(sorted({(each.name, each.version) for each in installed})).encode())
    digest.update(os.environ.get("XLA_FLAGS", "").encode())
    package = Path(__file__).parents[2]
    sources = sorted(path for part in ("attention", "kernels") for path in (package / part).rglob("*.py"))
    for path in sources:
        digest.update(path.read_bytes())
    if _DRIVER.exists():
        digest.update(_DRIVER.read_bytes())
    return digest.hexdigest()


def _file(check: Check) -> Path:
    return folder_of(check.device) / _file_name(check.backend.label) / f"{_file_name(str(check.kind))}.json"


def _file_name(text: str) -> str:
    return "-".join(re.findall(r"\w+", text))


def _read(path: Path) -> Verdict | None:
    with contextlib.suppress(OSError, ValueError, TypeError):  # a missing or damaged verdict is made again
        return Verdict(**json.loads(path.read_bytes()))
    return None
