"""The `attnlab` command: it parses the flags, and runs the module in this package that is named after the subcommand.

All flags are declared here, so that --help needs no heavy import.
"""

import argparse
import gc
import importlib
import logging
import sys
from collections.abc import Sequence

from attnlab.errors import InputError

# Importing and tracing make millions of objects, which Python by default scans for cycles after every 700.
GC_THRESHOLDS = (100_000, 20, 100)

_MODEL_HELP = "a run folder, or a pretrained model's folder or Hub name"
_DATA_HELP = "a file, a folder, a glob or a Hub name; give several to read them all"
_BENCH_PARTS = ("attention", "training", "evaluation", "generation", "data")
_BACKENDS = ("auto", "pallas", "triton", "cudnn", "xla", "reference")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status. A user's mistake is printed without a traceback."""
    options = parser().parse_args(arguments)
    gc.set_threshold(*GC_THRESHOLDS)
    try:
        from attnlab.cli.process import set_up

        set_up()
        from attnlab.cli.kernels import checked_in_children

        uses_device = options.command not in ("doctor", "sweep", "export")
        with checked_in_children(uses_device=uses_device):
            command = importlib.import_module(f"attnlab.cli.{options.command}")
            return command.run(options) or 0
    except (InputError, OSError) as error:
        print(f"Error: {str(error).strip()}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        logging.getLogger(__name__).info("Interrupted.")
        return 130


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="attnlab", description="Long-context attention research on JAX and Flax.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        purpose = "a Python file or module with your own patterns or layers"
        subparser.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE", help=purpose)
        return subparser

    _train_flags(command("train", "Train a model, or resume its training."))
    _sweep_flags(command("sweep", "Train and compare a grid of configs over several seeds, or continue doing so."))
    _bench_flags(command("bench", "Time attention, training, evaluation and the data pipeline on this machine."))
    _doctor_flags(command("doctor", "Check every attention backend on this machine, and time those that pass."))
    _eval_flags(command("eval", "Score a trained model."))
    _view_flags(command("view", "Write a page that shows a model's attention on a text."))
    _generate_flags(command("generate", "Continue a text, or with an encoder-decoder translate it."))
    _export_flags(command("export", "Write a model as a folder that transformers loads."))
    return top


def positive(text: str) -> int:
    """The type of a flag that takes a whole number of 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _train_flags(train: argparse.ArgumentParser) -> None:
    _config_flags(train, config_required=True)
    _training_data_flag(train)
    _workdir_flag(train)
    train.add_argument("--dry-run", action="store_true", help="print parameters, FLOPs and compiled memory, and stop")
    train.add_argument("--profile", action="store_true", help="write a trace of five steps, under WORKDIR/profile")
    _cluster_flags(train)


def _sweep_flags(sweep: argparse.ArgumentParser) -> None:
    _config_flags(sweep, config_required=True)
    _training_data_flag(sweep)
    _workdir_flag(sweep)
    sweep.add_argument("--dry-run", action="store_true", help="check and list the arms, and stop")
    sweep.add_argument("--slurm", action="store_true", help="run each as a Slurm job, as Sweep.slurm describes")


def _bench_flags(bench: argparse.ArgumentParser) -> None:
    _config_flags(bench, config_required=False)
    _training_data_flag(bench)
    bench.add_argument(
        "--only", nargs="+", choices=_BENCH_PARTS, default=_BENCH_PARTS, help="what to time (default: all)"
    )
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
    alone.add_argument("--backend", choices=_BACKENDS, default="auto")


def _doctor_flags(doctor: argparse.ArgumentParser) -> None:
    _config_flags(doctor, config_required=False)
    doctor.add_argument("--seconds", type=positive, metavar="N", help="then stop, and report what there is")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")


def _eval_flags(evaluate: argparse.ArgumentParser) -> None:
    _stored_model_flags(evaluate)
    evaluate.add_argument("--data", action="append", help=f"{_DATA_HELP} (default: the run's validation text)")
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
        "--rope-scaling",
        metavar="NAME",
        help="stretch RoPE beyond the trained length: linear, yarn, llama3 or your module.Class",
    )
    evaluate.add_argument(
        "--heads", action="store_true", help="each head's entropy, distance and mass on the first keys"
    )
    evaluate.add_argument("--compare", metavar="RUN", help="the KL divergence from that run's attention by distance")
    evaluate.add_argument("--plots", metavar="FOLDER", help="write plots there")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    _cluster_flags(evaluate)


def _view_flags(view: argparse.ArgumentParser) -> None:
    _stored_model_flags(view)
    text = view.add_mutually_exclusive_group(required=True)
    text.add_argument("--data", help="a file, a folder or a Hub name")
    text.add_argument("--text", help="the text itself")
    view.add_argument("--document", type=positive, default=1, metavar="N", help="which of the data's (default: 1)")
    view.add_argument("--target", metavar="TEXT", help="for an encoder-decoder (default: its own translation)")
    view.add_argument("--tokens", type=positive, metavar="N", help="keep only the first N tokens")
    view.add_argument("--focus", type=int, metavar="N", help="in a long text, the first query shown token to token")
    view.add_argument("--out", default="attention.html", metavar="FILE", help="default: attention.html")


def _generate_flags(generate: argparse.ArgumentParser) -> None:
    _stored_model_flags(generate)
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


def _export_flags(export: argparse.ArgumentParser) -> None:
    _stored_model_flags(export)
    export.add_argument("--out", required=True, metavar="FOLDER", help="a new or empty folder")


def _config_flags(command: argparse.ArgumentParser, config_required: bool) -> None:
    """The flags of the commands that build a model from gin files."""
    command.add_argument(
        "--config", action="append", required=config_required, metavar="FILE", help="gin; later files win"
    )
    command.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a binding: STEPS=500")
    command.add_argument("--model", dest="start_from", metavar="NAME", help=f"start from this: {_MODEL_HELP}")


def _stored_model_flags(command: argparse.ArgumentParser) -> None:
    """The flags of the commands that open a trained model."""
    command.add_argument("--model", required=True, metavar="NAME", help=_MODEL_HELP)
    command.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="such as Model.backend=xla")


def _training_data_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--data", action="append", help=f"{_DATA_HELP} (default: the config's)")


def _workdir_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workdir", help="where results go (default: under runs/, named after configs and data)")


def _cluster_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("several hosts; under Slurm, Open MPI or on a TPU pod, none of these is needed")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="of process 0")
    group.add_argument("--processes", type=positive, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0")
