"""The `attnlab` command. Flags are declared here, so that --help needs no heavy import."""

import argparse
import gc
import importlib
import logging
import sys
from collections.abc import Sequence

from attnlab.errors import InputError

# Importing and tracing make millions of objects, which Python by default scans for cycles after every 700.
GC_THRESHOLDS = (100_000, 20, 100)
_MODEL = "a run folder, or a pretrained model's folder or Hub name"
_DATA = "a file, a folder, a glob or a Hub name; give several to read them all"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="attnlab", description="Long-context attention research on JAX and Flax.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        purpose = "a Python file or module with your own patterns or layers"
        sub.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE", help=purpose)
        return sub

    train = command("train", "Train a model, or resume its training.")
    sweep = command("sweep", "Train and compare a grid of configs over several seeds, or continue doing so.")
    bench = command("bench", "Time attention, training, evaluation and the data pipeline on this machine.")
    doctor = command("doctor", "Check every attention backend on this machine, and time those that pass.")
    for each in (train, sweep, bench, doctor):
        required = each in (train, sweep)
        each.add_argument("--config", action="append", required=required, metavar="FILE", help="gin; later files win")
        each.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a binding: STEPS=500")
        each.add_argument("--model", dest="start_from", metavar="NAME", help=f"start from this: {_MODEL}")
    for each in (train, sweep, bench):
        each.add_argument("--data", action="append", help=f"{_DATA} (default: the config's)")
    for each in (train, sweep):
        each.add_argument("--workdir", help="where results go (default: under runs/, named after configs and data)")
    train.add_argument("--dry-run", action="store_true", help="print parameters, FLOPs and compiled memory, and stop")
    train.add_argument("--profile", action="store_true", help="write a trace of five steps, under WORKDIR/profile")
    sweep.add_argument("--dry-run", action="store_true", help="check and list the arms, and stop")
    sweep.add_argument("--slurm", action="store_true", help="run each as a Slurm job, as Sweep.slurm describes")

    doctor.add_argument("--seconds", type=positive, metavar="N", help="then stop, and report what there is")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")

    parts, backends = (
        ("attention", "training", "evaluation", "generation", "data"),
        ("auto", "pallas", "triton", "cudnn", "xla", "reference"),
    )
    bench.add_argument("--only", nargs="+", choices=parts, default=parts, help="what to time (default: all)")
    bench.add_argument("--out", default="runs/bench", metavar="FOLDER", help="for JSON and plots (default: runs/bench)")
    bench.add_argument("--json", action="store_true", help="print one JSON object")
    bench.add_argument("--torch-python", metavar="PATH", help="a Python with transformers, to time its generation too")
    bench.add_argument("--prompts", nargs="+", type=positive, default=[32, 896], metavar="N", help="their lengths")
    alone = bench.add_argument_group("attention alone; the config serves the other parts")
    alone.add_argument("--variants", nargs="+", metavar="NAME", help="such as dense, window or strided (default: all)")
    alone.add_argument("--lengths", nargs="+", type=positive, default=[2048, 8192, 32768], metavar="N")
    alone.add_argument("--batch-size", type=positive, default=1, metavar="N")
    alone.add_argument("--heads", type=positive, metavar="N", help="default: 4 on a CPU, else 16")
    alone.add_argument("--head-dim", type=positive, metavar="N", help="default: 64 on a CPU, else 128")
    alone.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: float32 on a CPU, else bfloat16")
    alone.add_argument("--backend", choices=backends, default="auto")

    evaluate = command("eval", "Score a trained model.")
    view = command("view", "Write a page that shows a model's attention on a text.")
    generate = command("generate", "Continue a text, or with an encoder-decoder translate it.")
    export = command("export", "Write a model as a folder that transformers loads.")
    for each in (evaluate, view, generate, export):
        each.add_argument("--model", required=True, metavar="NAME", help=_MODEL)
        each.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="such as Model.backend=xla")

    evaluate.add_argument("--data", action="append", help=f"{_DATA} (default: the run's validation text)")
    evaluate.add_argument(
        "--seq-len", type=positive, metavar="N", help="tokens of context (default: as trained; 1,024 if pretrained)"
    )
    evaluate.add_argument(
        "--stride", type=positive, metavar="N", help="targets scored in each window (default: as trained)"
    )
    evaluate.add_argument("--batch-size", type=positive, metavar="N", help="sequences at a time")
    evaluate.add_argument("--tokens", type=positive, metavar="N", help="score about this many, spread over the text")
    evaluate.add_argument(
        "--extrapolate", action="store_true", help="the same targets at 1, 2, 4 and 8 times the trained length"
    )
    evaluate.add_argument("--tasks", action="store_true", help="passkey retrieval, associative recall and copying")
    evaluate.add_argument("--multiples", nargs="+", type=positive, metavar="N", help="for those two (default: 1 2 4 8)")
    evaluate.add_argument(
        "--rope-scaling", choices=("linear", "yarn", "llama3"), help="stretch RoPE beyond the trained length"
    )
    evaluate.add_argument(
        "--heads", action="store_true", help="each head's entropy, distance and mass on the first keys"
    )
    evaluate.add_argument("--compare", metavar="RUN", help="the KL divergence from that run's attention by distance")
    evaluate.add_argument("--plots", metavar="FOLDER", help="write plots there")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    text = view.add_mutually_exclusive_group(required=True)
    text.add_argument("--data", help="a file, a folder or a Hub name")
    text.add_argument("--text", help="the text itself")
    view.add_argument("--document", type=positive, default=1, metavar="N", help="which of the data's (default: 1)")
    view.add_argument("--target", metavar="TEXT", help="for an encoder-decoder (default: its own translation)")
    view.add_argument("--tokens", type=positive, metavar="N", help="keep only the first N tokens")
    view.add_argument("--focus", type=int, metavar="N", help="in a long text, the first query shown token to token")
    view.add_argument("--out", default="attention.html", metavar="FILE", help="default: attention.html")

    generate.add_argument("--prompt", action="append", default=[], metavar="TEXT", help="give several for a batch")
    generate.add_argument("--prompt-file", action="append", default=[], metavar="FILE", help="a prompt, in UTF-8")
    generate.add_argument("--tokens", type=positive, metavar="N", help="the most to add (default: 100)")
    generate.add_argument("--temperature", type=float, metavar="T", help="sample (default: take the likeliest token)")
    generate.add_argument("--top-k", type=positive, metavar="K", help="sample among the K likeliest")
    generate.add_argument("--top-p", type=float, metavar="P", help="sample among the fewest that hold this share")
    generate.add_argument("--seed", type=int, default=0, metavar="N")
    generate.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end before this text")
    generate.add_argument("--stop-id", action="append", default=[], type=int, metavar="N", help="end before this token")
    generate.add_argument("--cache", choices=("plain", "fp8", "host", "host-fp8"), default="plain")
    generate.add_argument("--json", action="store_true", help="print a JSON list of prompts and texts")

    for each in (train, evaluate):
        group = each.add_argument_group("several hosts; under Slurm, Open MPI or on a TPU pod, none of these is needed")
        group.add_argument("--coordinator", metavar="HOST:PORT", help="of process 0")
        group.add_argument("--processes", type=positive, metavar="N")
        group.add_argument("--process-id", type=int, metavar="I", help="from 0")

    export.add_argument("--out", required=True, metavar="FOLDER", help="a new or empty folder")
    return top


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    gc.set_threshold(*GC_THRESHOLDS)
    try:
        from attnlab.cli.process import set_up

        set_up()
        from attnlab.cli.kernels import checked_in_children

        with checked_in_children(uses_device=options.command not in ("doctor", "sweep", "export")):
            return importlib.import_module(f"attnlab.cli.{options.command}").run(options) or 0
    except (InputError, OSError) as error:
        print(f"Error: {str(error).strip()}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        logging.getLogger(__name__).info("Interrupted.")
        return 130
