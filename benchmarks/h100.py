"""An H100 to compile for, on a machine without one. Needs the cuda extra and JAX_PLATFORMS=cpu."""

import jax
from jax.experimental import topologies

_TARGET = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}"""
# Tuning runs programs, and a Triton matrix product has no configuration without it.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def devices(count: int = 1) -> list[jax.Device]:
    """Eight to a host."""
    jax.devices()  # loads the CUDA plugin
    topology = f"1x{-(-count // 8)}x{min(count, 8)}"
    return topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology=topology).devices[:count]
