"""`attnlab doctor`: checks and times every attention backend on this machine."""

import argparse
import logging
import math
import time

import jax

from attnlab.attention.devices import Device
from attnlab.attention.doctor import examining, kinds
from attnlab.attention.doctor.kinds import CallKind
from attnlab.cli.config import Config, read_configs
from attnlab.cli.flags import flag_statements
from attnlab.data.loading import with_vocabulary
from attnlab.data.tokenizers import load_tokenizer
from attnlab.progress import track
from attnlab.reports import doctor as report
from attnlab.reports.tables import to_json
from attnlab.training.plan import trace_model

logger = logging.getLogger(__name__)


def run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + (options.seconds or math.inf)
    jax.config.update("jax_platforms", "cpu")  # the device is left to the child processes
    device = examining.find_device()
    has_config = options.config or options.set or options.start_from
    wanted = _kinds_of_config(options, device) if has_config else kinds.usual_on(device)
    checks = [check for kind in wanted for check in examining.checks_to_repeat(kind, device)]
    logger.info("Checking the attention backends on %s.", device.name)
    found = dict(track(examining.in_children(checks, deadline - time.monotonic()), "Checking", len(checks)))
    results = report.results(device, {check: found[check] for check in checks})
    print(to_json(results) if options.json else report.as_text(results))
    any_failed = any(row["outcome"] not in ("passed", "unfinished") for row in results["checks"])
    return 1 if any_failed else 0


def _kinds_of_config(options: argparse.Namespace, device: Device) -> list[CallKind]:
    """The kinds of call that the configured model makes on this device."""
    config = Config([*read_configs(options.config or ()), *flag_statements(options)])
    default_dtype = "bfloat16" if device.has_bfloat16 else "float32"  # this process itself sees only the CPU
    experiment = config.experiment().continuing({"model": {"dtype": default_dtype}})
    config.require_flags_read()
    model = with_vocabulary(experiment.model, load_tokenizer(experiment.data.tokenizer))
    found: list[CallKind] = []
    trace_model(model, experiment.objective.seq_len, lambda inputs: found.append(CallKind.of(inputs)))
    return list(dict.fromkeys(found))
