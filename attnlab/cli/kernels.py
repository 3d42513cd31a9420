"""Has a command check its attention kernels in child processes, where a hang or a crash does no harm."""

import contextlib
import importlib.util
import os
import platform
from collections.abc import Iterator

from attnlab.attention import backends, selection
from attnlab.attention.doctor import examining, kinds, verdicts
from attnlab.attention.doctor.verdicts import Check
from attnlab.paths import cache_folder


@contextlib.contextmanager
def checked_in_children(uses_device: bool = True) -> Iterator[None]:
    """Within it, a kernel with no verdict is checked in a child process. Enter it before JAX uses any device."""
    if uses_device:
        _examine_a_new_tpu()
    with selection.policy(in_children=True, hosts_agree=True):
        yield


def _examine_a_new_tpu() -> None:
    """Checks one usual call on a TPU, once for each machine and version of the software.

    A TPU admits one process, so a command must do this before it starts JAX's backend, when it cannot yet know its own
    calls. The usual call shows whether the kernel hangs or crashes here. The command then checks its own calls in its
    own process.
    """
    if not importlib.util.find_spec("libtpu") or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    done = cache_folder("verdicts") / f"{platform.node()}-{verdicts.software()[:16]}.examined"
    if done.exists():
        return
    if (device := examining.find_device()).platform == "tpu":
        kind = kinds.usual_on(device)[0]
        checks = [Check(backend, kind, device) for backend in backends.BACKENDS if backend.runs_on(device)]
        selection.examine_at_first_start(checks)
    with contextlib.suppress(OSError):
        done.parent.mkdir(parents=True, exist_ok=True)
        done.touch()
