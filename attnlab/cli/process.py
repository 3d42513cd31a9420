"""Settings for a whole process, which a command may make and a library may not."""

import ctypes
import logging
import os
import platform
import sys
import warnings

import jax

from attnlab.paths import cache_folder
from attnlab.progress import console


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def set_up() -> None:
    _reuse_freed_memory()
    logger = logging.getLogger("attnlab")
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    logger.setLevel(logging.INFO)
    for library in ("absl", "asyncio"):  # orbax logs each failure that it also raises
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")  # JAX then compiles
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Once one array of a checkpoint has failed, each that was still on its way prints a traceback."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _reuse_freed_memory() -> None:
    """Glibc returns a step's scratch memory to the system, and faulting it in again takes a quarter of a CPU step.

    Keeping it needs all threads to share one heap, for which many cores would queue.
    """
    if platform.libc_ver()[0] == "glibc" and (os.cpu_count() or 1) <= 16:
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for parameter, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)
