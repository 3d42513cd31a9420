"""Connects the processes of a multi-host job, which must happen before any other use of JAX's devices.

The processes are found from the flags, or else from the launcher: Slurm's srun, Open MPI or a TPU pod.
"""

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

HEARTBEAT_TIMEOUT_SECONDS = 30  # A host that is silent for this long counts as dead, and the others stop.
NO_FLAGS = argparse.Namespace()  # The options of a command that has no --coordinator.

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


class _Flags(NamedTuple):
    """The values of --coordinator, --processes and --process-id."""

    coordinator: str
    processes: int
    process_id: int

    @property
    def on_loopback(self) -> bool:
        host, _, _ = self.coordinator.rpartition(":")
        return host in _LOOPBACK


class _LocalTask(NamedTuple):
    """This process's rank among the job's processes on the same host, and their number."""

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
    """Initialises `jax.distributed` if this process is one of several. From then on, only process 0 logs."""
    if jax.distributed.is_initialized() or not is_one_of_several(options):
        return
    # JAX's pre-emption service would take over SIGTERM, which the training loop needs in order to save and stop.
    jax.config.update("jax_enable_preemption_service", False)
    # Under a launcher, JAX reads None as the one GPU whose index is the task's local rank. So all are listed.
    gpus = local_gpus(options) or list(range(_visible_gpu_count())) or None
    settings: dict[str, Any] = {"local_device_ids": gpus, "heartbeat_timeout_seconds": HEARTBEAT_TIMEOUT_SECONDS}
    if flags := _read_flags(options):
        jax.distributed.initialize(
            coordinator_address=flags.coordinator,
            num_processes=flags.processes,
            process_id=flags.process_id,
            coordinator_bind_address=flags.coordinator if flags.on_loopback else None,  # None is every address.
            cluster_detection_method="deactivate",
            **settings,
        )
    else:
        _join_detected_cluster(settings)
    if jax.default_backend() == "gpu":
        # The processes divide XLA's autotuning among them, so either all must compile a program or none. Only
        # process 0 writes the cache. If it alone found a program there, the others would wait for it for ever.
        jax.config.update("jax_enable_compilation_cache", False)
    if jax.process_index() != 0:
        logging.getLogger("attnlab").setLevel(logging.ERROR)


@contextlib.contextmanager
def leaving_on_failure() -> Iterator[None]:
    """In a multi-host job, prints an error and exits at once.

    An orderly exit would wait for the other hosts, which may be dead, or waiting for this one.
    """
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
    except (RuntimeError, ValueError) as error:  # Open MPI 5 without mpi4py gives one, for example.
        raise InputError(
            f"JAX could not find the job's other processes: {error} "
            "You can name them with --coordinator, --processes and --process-id."
        ) from error


def _read_flags(options: argparse.Namespace) -> _Flags | None:
    """The three flags, or None if none of them is given."""
    coordinator = getattr(options, "coordinator", None)
    processes = getattr(options, "processes", None)
    process_id = getattr(options, "process_id", None)
    if coordinator is None and processes is None and process_id is None:
        return None
    if coordinator and processes and process_id is not None:
        host, _, port = coordinator.rpartition(":")
        if host and port.isdecimal() and 0 <= process_id < processes:
            return _Flags(coordinator, processes, process_id)
    raise InputError("Give all of --coordinator=HOST:PORT, --processes=N and --process-id, from 0 to N - 1.")


def _launcher_task() -> _LocalTask | None:
    """This process's place on its host, or None unless Open MPI or srun started several processes.

    Open MPI is asked first. In a Slurm allocation it starts its daemons with srun, whose variables its tasks inherit.
    """
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        if _environment_int("OMPI_COMM_WORLD_SIZE", 1) <= 1:
            return None
        return _LocalTask(
            rank=_environment_int("OMPI_COMM_WORLD_LOCAL_RANK", 0),
            tasks=_environment_int("OMPI_COMM_WORLD_LOCAL_SIZE", 1),
        )
    if _environment_int("SLURM_STEP_NUM_TASKS", 1) == 1:
        return None
    # Slurm writes "2(x3),1" for three hosts with two tasks each, and a fourth with one.
    tasks_by_host = []
    for tasks, hosts in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        tasks_by_host += [int(tasks)] * int(hosts or 1)
    tasks_here = tasks_by_host[_environment_int("SLURM_NODEID", 0)] if tasks_by_host else 1
    return _LocalTask(rank=_environment_int("SLURM_LOCALID", 0), tasks=tasks_here)


def _sees_only_its_own(visible: int, tasks: int) -> bool:
    """Whether the launcher has already divided the host's GPUs, as --gpus-per-task and --gpu-bind do."""
    per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").split(":")[-1]  # The variable is such as "2" or "h100:2".
    return visible < tasks or per_task == str(visible) or visible * tasks <= _environment_int("SLURM_GPUS_ON_NODE", 0)


def _visible_gpu_count() -> int:
    """The number of GPUs that this process may use.

    It asks CUDA's driver, which heeds CUDA_VISIBLE_DEVICES and the job's cgroup, and takes no memory on any GPU.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    return 0 if failed else count.value


def _tpu_workers() -> int:
    """The number of hosts of this TPU pod, as JAX would list them, or 1 if there is no pod.

    The count is needed because a TPU with one host may list a worker named "local", which is no address to join.
    """
    if jax.config.jax_platforms == "cpu":
        return 1
    if GkeTpuCluster.is_env_present():
        return len(GkeTpuCluster._get_worker_list_in_slice()) * _environment_int("MEGASCALE_NUM_SLICES", 1)
    return GceTpuCluster.get_process_count() if GceTpuCluster.is_env_present() else 1


def _environment_int(variable: str, default: int) -> int:
    return int(os.environ.get(variable) or default)
