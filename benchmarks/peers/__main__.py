"""attnlab beside its peers, in one run. Each pairing of a workload and a contestant has its own process."""

import argparse
import concurrent.futures
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from attnlab.attention import selection
from attnlab.data.files import standard_library_files
from attnlab.reports import bench as report
from attnlab.reports.tables import to_json
from attnlab.storage.runs import replace_text
from attnlab.workers import Limits, run_worker, usable_cores
from benchmarks.peers import cases
from benchmarks.peers.cases import AS_IN_TRAINING, OURS, TORCH_PEERS
from benchmarks.peers.jax_worker import job_of, workload_of
from benchmarks.peers.jobs import Case, Job

ROOT = Path(__file__).parents[2]
GPU_LIMITS = Limits(compile_seconds=150, run_seconds=30)
CPU_LIMITS = Limits(compile_seconds=300, run_seconds=300)


def run_job(job: Job, torch_python: str, limits: Limits, deadline: float, errors: Path) -> dict[str, Any]:
    """Runs a job in a worker process. A failure is a result too, and its whole error is saved under `errors`."""
    if job.contestant in TORCH_PEERS:
        command = [torch_python, "-m", "benchmarks.peers.torch_worker"]
    else:
        command = [sys.executable, "-m", "benchmarks.peers.jax_worker"]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    ending = run_worker(command, job, limits, Path(job.scratch, "device.lock"), deadline, environment)
    result = ending.result if ending.how == "finished" else {"failure": f"{ending.how}: {ending.cause[:120]}"}
    if ending.how != "finished" and ending.stderr:
        errors.mkdir(exist_ok=True)
        name = re.sub(r"\W+", "-", f"{job.case.name} {job.contestant}")
        (errors / f"{name}.txt").write_text(ending.stderr, encoding="utf-8")
    print(job.case.name, job.contestant, result, file=sys.stderr)
    return {"workload": job.case.name, "contestant": job.contestant, **result}


def comparison(case: Case, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """One workload's row in the summary. Each ratio is the fastest peer's time over ours."""
    times = {row["contestant"]: row.get("both_ms", row.get("step_ms")) for row in rows if "failure" not in row}
    peers = {name: each for name, each in times.items() if not name.startswith(OURS)}
    fastest = min(peers, key=peers.__getitem__, default=None)

    def ratio(contestant: str) -> float | None:
        return peers[fastest] / times[contestant] if fastest and contestant in times else None

    return {
        "workload": case.name,
        "attnlab, ms": times.get(OURS),
        "fastest peer": fastest,
        "its ms": peers.get(fastest),
        "ratio": ratio(OURS),
        **({"ratio as in training": ratio(AS_IN_TRAINING)} if AS_IN_TRAINING in times else {}),
        "target": case.target,
    }


def summary(entries: Sequence[tuple[Case, str]], rows: list[dict[str, Any]]) -> dict[str, Any]:
    by_case = {case: [row for row in rows if row["workload"] == case.name] for case, _ in entries}
    return {
        "machine": report.machine(),
        "attention": [row for case, each in by_case.items() if not case.layers for row in each],
        "training": [row for case, each in by_case.items() if case.layers for row in each],
        "comparison": [comparison(case, each) for case, each in by_case.items() if each],
    }


def check_our_kernels(entries: Sequence[tuple[Case, str]]) -> None:
    """Runs the doctor's checks once. Otherwise each worker would, and would time kernels while others use the GPU."""
    checks = []
    for workload in dict.fromkeys(workload_of(case) for case, _ in entries if not case.layers):
        inputs, _ = jax.eval_shape(workload.inputs)
        checks += selection.needed_checks("auto", jax.eval_shape(workload.attention_inputs, inputs))
    with selection.policy(in_children=True):
        selection.examine(check for check in checks if not check.backend.is_experimental)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the workloads whose names hold this")
    parser.add_argument("--minutes", type=float, default=7.75, help="then stop, and report what there is")
    parser.add_argument("--torch-python", default=sys.executable, metavar="PATH", help="a Python that has torch")
    parser.add_argument("--out", type=Path, default=Path("runs/peers.json"), metavar="FILE")
    parser.add_argument("--rehearse", action="store_true", help="the first two jobs of a GPU, at a tiny size")
    options = parser.parse_args(arguments)

    deadline = time.monotonic() + 60 * options.minutes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers share the GPU
    on_gpu = jax.default_backend() == "gpu"
    entries = cases.gpu_entries() if on_gpu or options.rehearse else cases.cpu_entries()
    entries = [(case, contestant) for case, contestant in entries if options.only in case.name]
    if not entries:
        parser.error(f"no workload's name holds {options.only!r}")
    if options.rehearse:
        entries = [(cases.tiny(case), contestant) for case, contestant in entries[:2]]
    check_our_kernels(entries)

    options.out.parent.mkdir(parents=True, exist_ok=True)
    errors = options.out.with_name(f"{options.out.stem}-errors")
    workers = max(min(usable_cores() - 2, 14), 1) if on_gpu else 1
    rows = []
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(workers) as pool:
        # One long document, since short ones would spare attnlab work that the peers do.
        Path(scratch, "text.txt").write_bytes(b"".join(path.read_bytes() for path in standard_library_files()[:200]))
        limits = GPU_LIMITS if on_gpu else CPU_LIMITS
        jobs = [job_of(case, contestant, scratch) for case, contestant in entries]
        running = [pool.submit(run_job, job, options.torch_python, limits, deadline, errors) for job in jobs]
        for ended in concurrent.futures.as_completed(running):
            rows.append(ended.result())
            replace_text(options.out, to_json(summary(entries, rows)) + "\n")
    print(report.as_text({name: each for name, each in summary(entries, rows).items() if each}))
    failures = [row["failure"] for row in rows if "failure" in row and row["contestant"].startswith(OURS)]
    return int(any(not failure.startswith("cut short") for failure in failures))


if __name__ == "__main__":
    sys.exit(main())
