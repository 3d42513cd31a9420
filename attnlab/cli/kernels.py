"""How a command comes to trust its attention kernels."""

import contextlib
import importlib.util
import logging
import os
import platform
from collections.abc import Iterator

from attnlab.attention import backends, selection
from attnlab.attention.doctor import examining, kinds, verdicts
from attnlab.attention.doctor.verdicts import Check
from attnlab.paths import cache_folder

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def checked_in_children(uses_device: bool = True) -> Iterator[None]:
    """In here, a kernel with no verdict is checked in a child process. Enter it before any use of JAX's devices."""
    if uses_device:
        _examine_a_new_tpu()
    with selection.policy(in_children=True, hosts_agree=True):
        yield


def _examine_a_new_tpu() -> None:
    """A TPU admits one process, so a command must do this before it starts JAX's backend.

    It cannot yet know which calls it will make. The usual ones show whether the kernel hangs or crashes here, and the
    command then checks its own in its own process.
    """
    if not importlib.util.find_spec("libtpu") or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    done = cache_folder("verdicts") / f"{platform.node()}-{verdicts.software()[:16]}.examined"
    if done.exists():
        return
    if (device := examining.find_device()).platform == "tpu":
        logger.info("Checking the attention kernels on %s. This takes under a minute, once.", device.name)
        kind = kinds.usual_on(device)[0]
        checks = [Check(backend, kind, device) for backend in backends.BACKENDS if backend.runs_on(device)]
        list(examining.in_children(checks, selection.FIRST_START_SECONDS))
    with contextlib.suppress(OSError):
        done.parent.mkdir(parents=True, exist_ok=True)
        done.touch()
