"""Settings for a whole process, which a command may make and a library may not."""

import logging

import jax

from attnlab.paths import cache_folder
from attnlab.progress import console


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def set_up() -> None:
    logger = logging.getLogger("attnlab")
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # orbax logs each failure that it also raises
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
