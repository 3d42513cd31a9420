"""What a process tells JAX under each launcher. JAX's own detection runs; its network calls and CUDA are mocks."""

import argparse
import ctypes
import logging
import os
from unittest import mock

import jax
import pytest
from jax._src import distributed
from jax._src.clusters import cloud_tpu_cluster

from attnlab import InputError
from attnlab.cli import cluster


@pytest.fixture
def join(monkeypatch):
    """Gives the address, the number of processes and the GPUs that JAX would use, or None if it joins nothing."""
    for name in [name for name in os.environ if name.startswith(("SLURM", "OMPI", "TPU", "CUDA", "MEGASCALE"))]:
        monkeypatch.delenv(name)
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax._src.config, "update", settings.__setitem__)
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", mock.Mock(side_effect=AssertionError("asked the server")))
    monkeypatch.setattr(cloud_tpu_cluster.BaseTpuCluster, "wait_for_coordinator", mock.Mock())
    monkeypatch.setattr(logging.getLogger("attnlab"), "setLevel", mock.Mock())
    state = distributed.State()
    monkeypatch.setattr(jax.distributed, "initialize", state.initialize)

    def join(variables, gpus=0, platform="gpu", **flags):
        def count_devices(count):
            count.contents.value = gpus
            return 0

        driver = mock.Mock(cuInit=lambda _: 0 if gpus else 100, cuDeviceGetCount=count_devices)
        monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", platform == "tpu")
        monkeypatch.setattr(type(jax.config), "jax_platforms", None)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        options = argparse.Namespace(**{"coordinator": None, "processes": None, "process_id": None} | flags)
        cluster.join_hosts(options)
        assert cluster.is_one_of_several(options) == (state.client is not None)
        used = settings.get("jax_cuda_visible_devices")
        assert not gpus or not used or used == ",".join(map(str, cluster.local_gpus(options) or range(gpus)))
        return state.client and (state.coordinator_address, state.num_processes, used)

    join.settings = settings
    return join


def srun(by_host, tasks, host=0, rank=0, **others):
    job = {"JOB_ID": 0, "STEP_NODELIST": "gpu[1-4]", "NTASKS": tasks, "STEP_NUM_TASKS": tasks, "PROCID": rank}
    variables = job | {"STEP_TASKS_PER_NODE": by_host, "NODEID": host, "LOCALID": rank} | others
    return {f"SLURM_{name}": value for name, value in variables.items()}


def mpirun(on_host, tasks, rank=0):
    world = {"SIZE": tasks, "RANK": rank, "LOCAL_SIZE": on_host, "LOCAL_RANK": rank}
    address = {"OMPI_MCA_orte_hnp_uri": "0.0;tcp://gpu1:1"}
    return address | {f"OMPI_COMM_WORLD_{name}": value for name, value in world.items()}


@pytest.mark.parametrize(
    ("variables", "visible", "tasks", "used"),
    [
        pytest.param(srun("1(x2)", 2, host=1), 8, 2, "0,1,2,3,4,5,6,7", id="a task on each host"),
        pytest.param(srun("8(x2)", 16, rank=3), 8, 16, "3", id="a task for each GPU"),
        pytest.param(srun("4(x2),2", 10, host=2, rank=1), 8, 10, "4,5,6,7", id="fewer tasks on the last host"),
        pytest.param(srun("8", 8, rank=3, GPUS_PER_TASK=1), 1, 8, "0", id="--gpus-per-task=1"),
        pytest.param(srun("2", 2, rank=1, GPUS_PER_TASK="h100:4"), 4, 2, "0,1,2,3", id="--gpus-per-task=h100:4"),
        pytest.param(srun("2", 2, rank=1, GPUS_ON_NODE=8), 4, 2, "0,1,2,3", id="--gpu-bind"),
        pytest.param(srun("4", 4, rank=3, GPUS_PER_TASK=1, GPUS_ON_NODE=4), 4, 4, "3", id="--gpu-bind=none"),
        pytest.param(srun("2", 2) | {"JAX_LOCAL_DEVICE_IDS": "5,7"}, 8, 2, "5,7", id="the user's choice"),
        pytest.param(mpirun(1, 2), 8, 2, "0,1,2,3,4,5,6,7", id="Open MPI"),
        pytest.param(mpirun(4, 8, rank=2) | srun("1(x2)", 2), 8, 8, "4,5", id="Open MPI in an allocation"),
    ],
)
def test_a_hosts_gpus_are_divided_among_its_tasks(join, variables, visible, tasks, used):
    assert join(variables, visible) == ("gpu1:61440", tasks, used)


@pytest.mark.parametrize(
    ("host", "variables", "used"),
    [
        ("gpu1", {}, "0,1,2,3"),
        ("gpu1", srun("1(x2)", 2), "0,1,2,3"),
        ("gpu1", srun("1", 1), "0,1,2,3"),
        ("gpu1", srun("2", 2, rank=1), "2,3"),
        ("localhost", {}, "2,3"),
        ("localhost", {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, "0,1,2,3"),
    ],
)
def test_so_they_are_with_the_coordinator_named(join, host, variables, used):
    assert join(variables, 4, coordinator=f"{host}:9", processes=2, process_id=1) == (f"{host}:9", 2, used)


@pytest.mark.parametrize("variables", [{}, srun("1", 1), mpirun(1, 1), {"SLURM_JOB_ID": 1, "SLURM_NTASKS": 8}])
def test_a_lone_process_joins_nothing_and_keeps_its_gpus_and_its_cache(join, variables):
    assert join(variables, 8) is None and cluster.local_gpus() is None and not join.settings


@pytest.mark.parametrize(("platform", "cached"), [("gpu", False), ("cpu", True)])
def test_no_gpu_host_can_skip_a_compilation_that_the_others_wait_on(join, platform, cached):
    join(srun("1(x2)", 2), platform=platform)
    assert join.settings.get("jax_enable_compilation_cache", True) == cached


@pytest.mark.parametrize(
    ("variables", "metadata", "joined"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local"}, None, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, None, None),
        ({"TPU_SKIP_MDS_QUERY": 1}, None, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": 1}, "", ("a:8482", 2, None)),
        ({"TPU_WORKER_HOSTNAMES": "a", "TPU_WORKER_ID": 0, "MEGASCALE_NUM_SLICES": 2}, "", ("a:8482", 2, None)),
        ({}, "a", None),
        ({}, "a,b,c,d", ("a:8482", 4, None)),
    ],
)
def test_a_tpu_host_joins_only_if_several_workers_are_listed(join, monkeypatch, variables, metadata, joined):
    if metadata is not None:
        answers = {"agent-worker-number": "0", "worker-network-endpoints": metadata, "tpu-env": ""}
        monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: (answers[key], 200 if metadata else 404))
    assert join(variables, platform="tpu") == joined


def test_a_launcher_that_jax_cannot_read_is_an_input_error(join):
    with pytest.raises(InputError, match=r"mpi4py.*--coordinator"):
        join(mpirun(1, 2) | {"OMPI_VERSION": "5.0.1"})


def test_half_of_the_flags_are_refused(join):
    with pytest.raises(InputError, match="Give all of"):
        join({}, coordinator="gpu1:9", processes=2)
