"""Joins the other processes of a job. It must come before any other use of JAX's devices."""

import argparse
import contextlib
import ctypes
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax._src.clusters import GceTpuCluster, GkeTpuCluster

from attnlab.errors import InputError

SILENT_SECONDS = 30  # after which a host counts as dead, and the others stop
NO_FLAGS = argparse.Namespace()  # for a command that has no --coordinator

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


class _Flags(NamedTuple):
    coordinator: str
    processes: int
    process_id: int

    @property
    def on_loopback(self) -> bool:
        return self.coordinator.rpartition(":")[0] in _LOOPBACK


class _LocalTask(NamedTuple):
    """This process's place among those of the job on the same host."""

    rank: int
    tasks: int


def is_one_of_several(options: argparse.Namespace = NO_FLAGS) -> bool:
    """Whether the flags, Slurm, Open MPI or a TPU pod give this job several processes. It starts no JAX backend."""
    if flags := _read_flags(options):
        return flags.processes > 1
    return _launcher_task() is not None or _tpu_workers() > 1


def local_gpus(options: argparse.Namespace = NO_FLAGS) -> list[int] | None:
    """This process's GPUs, as indices among the visible ones, or None for all of them. It starts no JAX backend.

    Tasks that share a host and see the same GPUs get equal shares of them.
    """
    flags = _read_flags(options)
    task = _launcher_task()
    if (flags or task) and (chosen := os.environ.get("JAX_LOCAL_DEVICE_IDS")):
        return [int(index) for index in chosen.split(",")]
    if task is None and flags and flags.on_loopback and "CUDA_VISIBLE_DEVICES" not in os.environ:
        task = _LocalTask(flags.process_id, flags.processes)
    if task is None or task.tasks == 1:
        return None
    visible = _visible_gpu_count()
    if _sees_only_its_own(visible, task.tasks):
        return None
    per_task = visible // task.tasks
    return list(range(task.rank * per_task, (task.rank + 1) * per_task))


def join_hosts(options: argparse.Namespace = NO_FLAGS) -> None:
    if jax.distributed.is_initialized() or not is_one_of_several(options):
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM, on which the hosts vote
    # Under a launcher, JAX reads None as the one GPU whose index is the task's local rank. So all are listed.
    gpus = local_gpus(options) or list(range(_visible_gpu_count())) or None
    settings: dict[str, Any] = {"local_device_ids": gpus, "heartbeat_timeout_seconds": SILENT_SECONDS}
    if flags := _read_flags(options):
        bind_address = flags.coordinator if flags.on_loopback else None  # None listens on every address
        jax.distributed.initialize(
            *flags, coordinator_bind_address=bind_address, cluster_detection_method="deactivate", **settings
        )
    else:
        _join_detected_cluster(settings)
    if jax.default_backend() == "gpu":
        # The processes divide XLA's autotuning among them, so either all must compile a program or none. Only
        # process 0 writes the cache. If it alone found a program there, the others would wait for it for ever.
        jax.config.update("jax_enable_compilation_cache", False)
    if jax.process_index():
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


def _join_detected_cluster(settings: dict[str, Any]) -> None:
    try:
        jax.distributed.initialize(**settings)
    except jax.errors.JaxRuntimeError:
        raise
    except (RuntimeError, ValueError) as error:  # such as Open MPI 5 without mpi4py
        raise InputError(
            f"JAX could not find the job's other processes: {error} "
            "You can name them with --coordinator, --processes and --process-id."
        ) from error


def _read_flags(options: argparse.Namespace) -> _Flags | None:
    address, count, index = (getattr(options, name, None) for name in _Flags._fields)
    if (address, count, index) == (None, None, None):
        return None
    host, _, port = (address or "").rpartition(":")
    if not (address and host and port.isdecimal() and count and index is not None and 0 <= index < count):
        raise InputError("Give all of --coordinator=HOST:PORT, --processes=N and --process-id, from 0 to N - 1.")
    return _Flags(address, count, index)


def _launcher_task() -> _LocalTask | None:
    """None unless Open MPI or srun started several processes.

    Open MPI comes first: in a Slurm allocation it starts its daemons with srun, whose variables its tasks inherit.
    """
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        task = _LocalTask(_number("OMPI_COMM_WORLD_LOCAL_RANK", 0), _number("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
        return task if _number("OMPI_COMM_WORLD_SIZE", 1) > 1 else None
    if _number("SLURM_STEP_NUM_TASKS", 1) == 1:
        return None
    # Slurm writes "2(x3),1" for three hosts with two tasks each, and a fourth with one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks_by_host = [int(tasks) for tasks, hosts in groups for _ in range(int(hosts or 1))]
    return _LocalTask(_number("SLURM_LOCALID", 0), tasks_by_host[_number("SLURM_NODEID", 0)] if groups else 1)


def _sees_only_its_own(visible: int, tasks: int) -> bool:
    """Whether the launcher has already divided the host's GPUs, as --gpus-per-task and --gpu-bind do."""
    per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # such as "2" or "h100:2"
    return visible < tasks or per_task == str(visible) or visible * tasks <= _number("SLURM_GPUS_ON_NODE", 0)


def _visible_gpu_count() -> int:
    """Asks CUDA's driver, which heeds CUDA_VISIBLE_DEVICES and the job's cgroup. No memory is taken on any GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    return 0 if failed else count.value


def _tpu_workers() -> int:
    """As JAX would list them. A TPU with one host may list a worker named "local", which is no address to join."""
    if jax.config.jax_platforms == "cpu":
        return 1
    if GkeTpuCluster.is_env_present():
        return len(GkeTpuCluster._get_worker_list_in_slice()) * _number("MEGASCALE_NUM_SLICES", 1)
    return GceTpuCluster.get_process_count() if GceTpuCluster.is_env_present() else 1


def _number(variable: str, default: int) -> int:
    return int(os.environ.get(variable) or default)
