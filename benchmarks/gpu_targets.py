"""GPUs to compile for, on a machine without one. Needs the cuda extra and JAX_PLATFORMS=cpu."""

from typing import NamedTuple

import jax
from jax.experimental import topologies


class Card(NamedTuple):
    name: str
    major: int  # the major version of its compute capability
    cores: int
    shared_memory_kb: int  # the most for one thread block
    memory_gb: int


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", 8, 108, 163, 85),
    "h100": Card("NVIDIA H100 80GB HBM3", 9, 132, 227, 85),
    "b200": Card("NVIDIA B200", 10, 148, 227, 180),
}
# The rates and the cache's size are an H100's. They only guide XLA's choice of fusions.
_TARGET = """
platform_name: "CUDA"  device_description_str: "{card.name}"
runtime_version {{ major: 13 }}  dnn_version_info {{ major: 9 minor: 19 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {card.major} }}  core_count: {card.cores}  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: {card.memory_gb}000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {per_block}  shared_memory_per_core: {per_core}
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}}"""


def devices(gpu: str, count: int = 1) -> list[jax.Device]:
    """Stand-ins for `count` GPUs of that kind, with eight to a host. They can be compiled for, and run nothing."""
    jax.devices()  # loads the CUDA plugin
    card = CARDS[gpu]
    per_block = card.shared_memory_kb * 1024
    target = _TARGET.format(card=card, per_block=per_block, per_core=per_block + 1024)
    hosts = -(-count // 8)
    topology = f"1x{hosts}x{min(count, 8)}"
    return topologies.get_topology_desc(gpu, "cuda", target_config=target, topology=topology).devices[:count]
