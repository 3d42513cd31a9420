"""The `attnlab` command. Flags are declared here, so that --help needs no heavy import."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from attnlab.errors import InputError


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="attnlab", description="Long-context attention research on JAX and Flax.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        purpose = "a Python file or module with your own patterns or layers"
        sub.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE", help=purpose)
        return sub

    train = command("train", "Train a model, or resume its training.")
    train.add_argument(
        "--config", action="append", required=True, metavar="FILE", help="a gin file; later ones override"
    )
    train.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="a gin binding, such as STEPS=500"
    )
    train.add_argument("--data", help="a file, a folder or a Hub name (default: the config's)")
    train.add_argument("--workdir", help="the run's folder (default: under runs/, named after the configs and data)")

    evaluate = command("eval", "Score a trained model.")
    evaluate.add_argument("--model", required=True, metavar="RUN", help="a run folder")
    evaluate.add_argument("--data", help="a file, a folder or a Hub name (default: the run's validation text)")
    evaluate.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="such as Data.field=body")
    evaluate.add_argument("--seq-len", type=positive, metavar="N", help="tokens of context (default: as trained)")
    evaluate.add_argument(
        "--stride", type=positive, metavar="N", help="targets scored in each window (default: as trained)"
    )
    evaluate.add_argument("--batch-size", type=positive, metavar="N", help="sequences at a time")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    return top


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        from attnlab.cli.process import set_up

        set_up()
        return importlib.import_module(f"attnlab.cli.{options.command}").run(options) or 0
    except (InputError, OSError) as error:
        print(f"Error: {str(error).strip()}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        logging.getLogger(__name__).info("Interrupted.")
        return 130
