import gc
import os
import shutil
import tempfile
from pathlib import Path

# Before JAX is imported. Subprocesses inherit these.
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers inherit the folder too, so they share tokens, programs and runs
    _cache = tempfile.TemporaryDirectory(prefix="attnlab-tests-")
    os.environ["ATTNLAB_CACHE"] = _cache.name
SHARED = Path(os.environ["ATTNLAB_CACHE"])
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(SHARED / "compiled"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, on cores that the other worker needs
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # source locations in the compiled programs take time to make
os.environ["PJRT_NPROC"] = "16"  # with fewer threads than warpgroups, the kernel interpreter hangs
# Compiling is most of the tests' time. These flags cut it, the second by two thirds: it selects XLA's older emitters,
# which write LLVM IR without a pass through MLIR. Set XLA_FLAGS to the empty string to test with XLA's defaults.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters "
    "--xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)

from attnlab.cli.main import GC_THRESHOLDS  # noqa: E402

gc.set_threshold(*GC_THRESHOLDS)

import filelock  # noqa: E402
import hypothesis  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from runs import make_project, project_flags, train  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
if jax.default_backend() != "gpu":
    os.environ["TRITON_INTERPRET"] = "1"
del os.environ["PJRT_NPROC"]  # JAX has started, and no subprocess interprets a kernel
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A worker takes one file at a time. These short files go last, the longest of them first, to even out the workers.
LAST_FILES = [
    "test_faults.py",
    "test_pretrained.py",
    "test_evaluation.py",
    "test_tuning.py",
    "test_packaging.py",
    "test_generation.py",
    "test_maps.py",
    "test_config.py",
    "test_extending.py",
    "test_viewer.py",
    "test_data_corpus.py",
    "test_batches.py",
]


@pytest.fixture(autouse=True, scope="module")
def free_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def project():
    """The flags that name a tiny config and a few documents. The first worker that needs them writes them."""
    folder = SHARED / "project"
    with filelock.FileLock(SHARED / "project.lock"):
        return project_flags(folder) if folder.exists() else make_project(folder)


@pytest.fixture(scope="session")
def finished(project):
    """A run of that project, with checkpoints at steps 2, 4 and 6. All workers share it, so change only a `copy`."""
    folder = SHARED / "finished"
    with filelock.FileLock(SHARED / "finished.lock"):
        if not folder.exists():
            assert train(project, folder) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def without_plots(monkeypatch):
    """Validation logs blank pictures. Drawing the real ones is a fifth of a tiny run, and other tests check them."""
    blank = np.zeros((1, 1, 3), np.uint8)
    monkeypatch.setattr("attnlab.evaluation.maps.MapDrawer.__call__", lambda *_: blank)
    monkeypatch.setattr("attnlab.training.metrics_writer.to_pixels", lambda _: blank)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the cases that are marked as thorough")


def pytest_collection_modifyitems(config, items):
    ranks = {name: rank for rank, name in enumerate(LAST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, -1))
    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
