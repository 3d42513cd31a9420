import os
import tempfile

# Before JAX is imported. Subprocesses inherit all three.
os.environ.setdefault("PJRT_NPROC", "16")  # with fewer threads than warpgroups, the kernel interpreter hangs
os.environ["ATTNLAB_CACHE"] = tempfile.mkdtemp(prefix="attnlab-tests-")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax

jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
