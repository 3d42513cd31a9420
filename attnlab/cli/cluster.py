"""Joins the other hosts of a job. It must come before any other use of JAX's devices."""

import argparse
import contextlib
import functools
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator

import jax

from attnlab.errors import InputError

SILENT_SECONDS = 30  # after which a host counts as dead, and the others stop


def join_hosts(options: argparse.Namespace) -> None:
    address, count, index = options.coordinator, options.processes, options.process_id
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM, on which the hosts vote
    initialize = functools.partial(jax.distributed.initialize, heartbeat_timeout_seconds=SILENT_SECONDS)
    if (address, count, index) != (None, None, None):
        host, _, port = (address or "").rpartition(":")
        if not (host and port.isdecimal() and count and index is not None and 0 <= index < count):
            raise InputError("Give all of --coordinator=HOST:PORT, --processes=N and --process-id, from 0 to N - 1.")
        private = address if host in ("localhost", "127.0.0.1", "[::1]") else None  # else it listens on every address
        initialize(address, count, index, coordinator_bind_address=private)
    elif any(int(os.environ.get(name, 1)) > 1 for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")):
        initialize()
    elif importlib.util.find_spec("libtpu") and os.environ.get("JAX_PLATFORMS") != "cpu":
        with contextlib.suppress(ValueError):  # JAX found no pod
            initialize()
    if jax.distributed.is_initialized() and jax.process_index():
        logging.getLogger("attnlab").setLevel(logging.ERROR)


@contextlib.contextmanager
def leaving_on_failure() -> Iterator[None]:
    """An orderly exit waits for the other hosts, which may be dead, or waiting for this one."""
    try:
        yield
    except (InputError, OSError, jax.errors.JaxRuntimeError) as error:
        if not jax.distributed.is_initialized():
            raise
        cause = str(error).strip().splitlines()[0]
        if isinstance(error, jax.errors.JaxRuntimeError):
            cause = f"Another host may have failed ({cause[:200]}). Whole checkpoints are safe, and resume on any mesh."
        print(f"Error on host {jax.process_index()}: {cause}", file=sys.stderr, flush=True)
        os._exit(1)
