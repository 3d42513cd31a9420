"""Settings of the whole process. The commands make them, and importing attnlab as a library does not."""

import ctypes
import logging
import os
import platform
import sys
import warnings

import jax

from attnlab.paths import cache_folder
from attnlab.progress import console

# The parameters of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_MAX_CORES_FOR_ONE_HEAP = 16


class _ConsoleHandler(logging.Handler):
    """Prints log lines through the shared console, so that they appear above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def set_up() -> None:
    """Configures memory allocation, logging and JAX's compilation cache. Call it before a command does any work."""
    _reuse_freed_memory()

    logger = logging.getLogger("attnlab")
    logger.handlers = [_ConsoleHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    # Through these loggers, orbax reports each failure that it also raises.
    for library in ("absl", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable

    # A cache that cannot be used does no harm, since JAX then compiles.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Hides the traceback that each of a checkpoint's pending arrays would print once one of them has failed."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _reuse_freed_memory() -> None:
    """Tells glibc to keep freed memory for the next allocation.

    By default it returns a step's scratch memory to the system, and faulting that in again takes a quarter of a step
    on a CPU. Keeping it needs all threads to share one heap, so it is not done where many cores would queue for that.
    """
    libc_name, _ = platform.libc_ver()
    if libc_name != "glibc" or (os.cpu_count() or 1) > _MAX_CORES_FOR_ONE_HEAP:
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_ARENA_MAX, 1)
