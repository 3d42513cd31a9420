"""Everything to run on a GPU machine, within nine minutes: the doctor, configs/gpu.gin, and then the peers.

Each part saves its results as it ends, and one that fails does not stop the others.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 525
DOCTOR_SECONDS = 110
TRAINING_SECONDS = 170
GRACE_SECONDS = 12  # for a part to save what it has, once it is told to stop
STEPS = 1000
TINY = ["SEQ_LEN=64", "Model.layers=1", "Model.width=16", "Model.heads=2", "Training.validation_tokens=64"]


def run_part(name: str, arguments: Sequence[Any], seconds: float, out: Path) -> bool:
    """Runs Python under a time limit, and says if it succeeded. Output goes to NAME.txt, and messages to NAME.log."""
    print(f"Running {name}. Its messages are in {out / name}.log.", file=sys.stderr)
    with (out / f"{name}.txt").open("w") as output, (out / f"{name}.log").open("w") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=output, stderr=log)
        # At its limit the part is asked to stop, and after the grace period it is killed.
        for wait, stop in ((seconds - GRACE_SECONDS, process.terminate), (GRACE_SECONDS, process.kill)):
            try:
                return process.wait(None if math.isinf(wait) else max(wait, 0)) == 0
            except subprocess.TimeoutExpired:
                stop()
    process.wait()
    return False


def training_summary(workdir: Path) -> dict[str, Any]:
    """How far a run got. Its rates are medians over the logged steps but the first, which holds the warm-up."""
    metrics = workdir / "metrics.jsonl"
    lines = [json.loads(line) for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []
    if not lines:
        return {}
    rates = [name for name in ("tokens_per_second", "model_tflops", "mfu") if name in lines[0]]
    validated = [line for line in lines if "validation_bits_per_byte" in line]
    return {
        "steps": lines[-1]["step"],
        **{name: statistics.median(line[name] for line in lines[1:] or lines) for name in rates},
        "validated at step": validated[-1]["step"] if validated else None,
        "bits per byte": validated[-1]["validation_bits_per_byte"] if validated else None,
    }


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--data", type=Path, help="text to train on (default: Python's standard library)")
    parser.add_argument("--torch-python", default=sys.executable, metavar="PATH", help="a Python that has torch")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="a new one (default: under runs/, by the time)")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes and with no deadline, as on a CPU")
    options = parser.parse_args(arguments)
    out = (options.out or Path("runs", time.strftime("gpu-%Y%m%d-%H%M%S"))).resolve()
    if options.data and not options.data.exists():
        parser.error(f"--data: there is no {options.data}")
    if any(out.glob("*")):
        parser.error(f"--out: {out} is not empty")
    out.mkdir(parents=True, exist_ok=True)
    time_factor = math.inf if options.rehearse else 1
    deadline = time.monotonic() + TOTAL_SECONDS * time_factor
    config = ["--config=configs/gpu.gin", *(f"--set={binding}" for binding in TINY if options.rehearse)]

    scope = config if options.rehearse else [f"--seconds={DOCTOR_SECONDS - 2 * GRACE_SECONDS}"]
    succeeded = {"doctor": run_part("doctor", ["-m", "attnlab", "doctor", *scope], DOCTOR_SECONDS * time_factor, out)}
    print((out / "doctor.txt").read_text(), flush=True)
    if not options.rehearse and (out / "doctor.txt").read_text().startswith("cpu."):
        sys.exit("Error: JAX finds no GPU here. Install the cuda extra, or add --rehearse.")

    data = [f"--data={options.data.resolve()}"] if options.data else []
    steps = [f"--set=STEPS={2 if options.rehearse else STEPS}", "--set=MESH={'data': 1, 'context': 1}"]
    training = ["train.py", *config, *data, *steps, f"--workdir={out / 'run'}"]
    finished = run_part("training", training, TRAINING_SECONDS * time_factor, out)
    summary = training_summary(out / "run")
    succeeded["training"] = finished or "Stopped by SIGTERM" in (out / "training.log").read_text()
    (out / "training.txt").write_text(json.dumps(summary, indent=2) + "\n")
    print(f"configs/gpu.gin: {(out / 'training.txt').read_text()}", flush=True)

    seconds_left = deadline - time.monotonic()
    peers = ["-m", "benchmarks.peers", f"--torch-python={options.torch_python}", f"--out={out / 'peers.json'}"]
    peers += [f"--minutes={(seconds_left - 2 * GRACE_SECONDS) / 60}"]
    if options.rehearse:
        peers.append("--rehearse")
    succeeded["peers"] = run_part("peers", peers, seconds_left, out)
    print((out / "peers.txt").read_text())

    failed = [name for name in succeeded if not succeeded[name]]
    for name in failed:
        print(f"Something in {name} failed: see {out / name}.txt and {out / name}.log.", file=sys.stderr)
    print(f"Saved in {out}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
