"""attnlab beside its peers, in one run. Each pairing of a workload and a contestant has its own process."""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from attnlab.data.files import standard_library_files
from attnlab.reports import bench as report
from attnlab.reports.tables import to_json
from benchmarks.peers.cases import OURS, TORCH_PEERS, cpu_entries, gpu_entries
from benchmarks.peers.jax_worker import workload_of
from benchmarks.peers.jobs import Case, Job

ROOT = Path(__file__).parents[2]


def run_job(case: Case, contestant: str, scratch: str, torch_python: str, deadline: float) -> dict[str, Any]:
    ids = workload_of(case).segment_ids()
    job = Job(case, contestant, scratch, None if ids is None else ids[0].tolist())
    python, worker = (torch_python, "torch") if contestant in TORCH_PEERS else (sys.executable, "jax")
    command, left = [python, "-m", f"benchmarks.peers.{worker}_worker"], max(deadline - time.monotonic(), 0)
    try:
        ended = subprocess.run(command, input=job.dumps(), cwd=ROOT, capture_output=True, text=True, timeout=left)
    except subprocess.TimeoutExpired:
        result: dict[str, Any] = {"failure": "out of time"}
    else:  # a contestant that cannot run a workload is a result too
        reason = (ended.stderr.strip().splitlines() or ["killed"])[-1][:120]
        result = {"failure": reason} if ended.returncode else json.loads(ended.stdout.splitlines()[-1])
    print(case.name, contestant, result, file=sys.stderr)
    return {"workload": case.name, "contestant": contestant, **result}


def comparison(case: Case, rows: list[dict[str, Any]]) -> dict[str, Any]:
    times = {row["contestant"]: row.get("both_ms", row.get("step_ms")) for row in rows if "failure" not in row}
    peers = {name: each for name, each in times.items() if not name.startswith(OURS)}
    fastest = min(peers, key=peers.__getitem__, default=None)
    ratio = peers[fastest] / times[OURS] if fastest and OURS in times else None
    ours = {"workload": case.name, "attnlab, ms": times.get(OURS)}
    return {**ours, "fastest peer": fastest, "its ms": peers.get(fastest), "ratio": ratio, "target": case.target}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the workloads whose names hold this")
    parser.add_argument("--minutes", type=float, default=7.75, help="then stop, and report what there is")
    parser.add_argument("--torch-python", default=sys.executable, metavar="PATH", help="a Python that has torch")
    parser.add_argument("--out", type=Path, default=Path("runs/peers.json"), metavar="FILE")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers share the GPU
    if on_gpu := jax.default_backend() == "gpu":
        from attnlab.kernels.hopper import CANDIDATES
    entries = gpu_entries([name for name in CANDIDATES if name != "default"]) if on_gpu else cpu_entries()
    if not (entries := [entry for entry in entries if options.only in entry[0].name]):
        parser.error(f"no workload's name holds {options.only!r}")
    workers = max(min((os.cpu_count() or 1) - 2, 14), 1) if on_gpu else 1
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(workers) as pool:
        # One long document, since short ones would spare attnlab work that the peers do.
        Path(scratch, "text.txt").write_bytes(b"".join(path.read_bytes() for path in standard_library_files()[:200]))
        rows = list(pool.map(lambda entry: run_job(*entry, scratch, options.torch_python, deadline), entries))
    cases = {case: [row for row in rows if row["workload"] == case.name] for case, _ in entries}
    results = {
        "machine": report.machine(),
        "attention": [row for case, each in cases.items() if not case.layers for row in each],
        "training": [row for case, each in cases.items() if case.layers for row in each],
        "comparison": [comparison(*item) for item in cases.items()],
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(to_json(results) + "\n", encoding="utf-8")
    print(report.as_text({name: each for name, each in results.items() if each}))
    return int(any("failure" in row and row["contestant"] == OURS for row in rows))


if __name__ == "__main__":
    sys.exit(main())
