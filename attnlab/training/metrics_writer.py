"""What a run writes as it goes: metrics.jsonl and TensorBoard's events. Only the leading host writes."""

import contextlib
import json
import math
import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from attnlab.errors import InputError
from attnlab.evaluation.heads import PerLayer
from attnlab.plots import head_grid, to_pixels
from attnlab.storage.runs import Run, replace_text

# Of the attention statistics, metrics.jsonl has only these, which cover the whole model.
_ATTENTION_KEYS = {"attention_entropy/bits/mean": "entropy_bits", "attention_max_logit/max": "max_logit"}


class Events(contextlib.AbstractContextManager):
    """A TensorBoard events file. It is written at once, since a kill would lose what `SummaryWriter` has queued."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), filename_suffix=f".{time.time_ns()}")
        # This tells TensorBoard to forget what earlier files hold from this step on.
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self.add(step, [Summary(value=entries)])

    def add(self, step: int, summaries: Iterable[Summary]) -> None:
        for each in summaries:
            self._write(step, summary=each)

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()

    def __exit__(self, *error: object) -> None:
        self._writer.close()


class MetricsWriter(Events):
    """A run's logs. What an earlier process wrote after `step` is dropped, so that each step appears once."""

    def __init__(self, run: Run, step: int, config: str | None) -> None:
        super().__init__(run.tensorboard, step + 1)
        self._metrics_file = run.metrics_file
        earlier_lines = [line for line in read_metrics(run) if line["step"] <= step]
        replace_text(self._metrics_file, "".join(json.dumps(line) + "\n" for line in earlier_lines))
        if config is not None:
            as_code_block = textwrap.indent(config, "    ")
            self.add(step + 1, [summary.text("config", as_code_block)])

    def log_step(self, step: int, scalars: Mapping[str, float], memory_bytes: int) -> None:
        """Writes the scalars to TensorBoard, and a line to metrics.jsonl."""
        self.scalars(step, scalars)
        line: dict[str, Any] = {"step": step}
        for tag, value in scalars.items():
            if key := _json_key(tag):
                line[key] = value if math.isfinite(value) else None  # JSON has no NaN
        line["memory_bytes"] = memory_bytes
        with self._metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def entropy_picture(self, step: int, layers: Sequence[str], heads: Mapping[str, PerLayer]) -> None:
        panels = {"Entropy, bits": heads["entropy_bits"], "Share of log2(visible keys)": heads["entropy_share"]}
        self.picture(step, "attention_entropy/layers_by_heads", to_pixels(head_grid(layers, panels)))

    def picture(self, step: int, tag: str, pixels: np.ndarray) -> None:
        self.add(step, [summary.image(tag, pixels, dataformats="HWC")])


def read_metrics(run: Run) -> list[dict[str, Any]]:
    """The lines of a run's metrics.jsonl, without a last one that a kill cut short."""
    text = run.metrics_file.read_text(encoding="utf-8") if run.metrics_file.exists() else ""
    *whole_lines, _ = text.split("\n")
    try:
        return [json.loads(line) for line in whole_lines if line.strip()]
    except json.JSONDecodeError as error:
        raise InputError(f"{run.metrics_file} has a damaged line, which you may delete: {error.doc[:60]!r}") from error


def _json_key(tag: str) -> str | None:
    """The key in metrics.jsonl for a TensorBoard tag, or None if that file leaves it out."""
    group, _, name = tag.partition("/")
    if group == "train":
        return name
    if group == "validation":
        return f"validation_{name}"
    if group.startswith("attention_"):
        return _ATTENTION_KEYS.get(tag)
    return tag
