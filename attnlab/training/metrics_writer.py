"""What a run writes as it goes: metrics.jsonl and TensorBoard's events."""

import contextlib
import json
import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from attnlab.errors import InputError
from attnlab.plots import head_grid, to_pixels
from attnlab.sharding.hosts import is_leader
from attnlab.storage.runs import Run, replace_text

type PerHead = Mapping[str, Sequence[Float[np.ndarray, "heads"]]]


class Events(contextlib.AbstractContextManager):
    """Writes at once. SummaryWriter queues, so a kill could lose points that lie before a checkpoint."""

    def __init__(self, folder: Any, first_step: int) -> None:
        self._writer: Any = None  # one host writes for all
        if is_leader():
            folder.mkdir(parents=True, exist_ok=True)
            self._writer = EventsWriter(str(folder / "events"), filename_suffix=f".{time.time_ns()}")
        # Tells TensorBoard to forget what earlier files hold from this step on.
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.add(step, [Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])])

    def add(self, step: int, summaries: Iterable[Summary]) -> None:
        for each in summaries:
            self._write(step, summary=each)

    def _write(self, step: int, **content: Any) -> None:
        if self._writer:
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
            self._writer.flush()

    def __exit__(self, *error: object) -> None:
        if self._writer:
            self._writer.close()


class MetricsWriter(Events):
    """Drops whatever an earlier process wrote after `step`, so that each step appears once."""

    def __init__(self, run: Run, step: int, config: str | None) -> None:
        super().__init__(run.tensorboard, step + 1)
        self._metrics = run.metrics_file
        if self._writer:
            kept = (line for line in read_metrics(run) if line["step"] <= step)
            replace_text(self._metrics, "".join(json.dumps(line) + "\n" for line in kept))
        if config is not None:
            self.add(step + 1, [summary.text("config", textwrap.indent(config, "    "))])

    def line(self, values: Mapping[str, Any]) -> None:
        if self._writer:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(values) + "\n")

    def entropy(self, step: int, layers: Sequence[str], heads: PerHead) -> None:
        values = {}
        for unit in ("bits", "share"):
            values[f"attention_entropy/{unit}/mean"] = np.concatenate(heads[f"entropy_{unit}"]).mean()
            for layer, row in zip(layers, heads[f"entropy_{unit}"], strict=True):
                values[f"attention_entropy/{unit}/{layer}/mean"] = row.mean()
                values |= {f"attention_entropy/{unit}/{layer}/head_{head}": value for head, value in enumerate(row)}
        self.scalars(step, values)

    def entropy_picture(self, step: int, layers: Sequence[str], heads: PerHead) -> None:
        panels = {"Entropy, bits": heads["entropy_bits"], "Share of log2(visible keys)": heads["entropy_share"]}
        self.picture(step, "attention_entropy/layers_by_heads", to_pixels(head_grid(layers, panels)))

    def picture(self, step: int, tag: str, pixels: np.ndarray) -> None:
        self.add(step, [summary.image(tag, pixels, dataformats="HWC")])


def read_metrics(run: Run) -> list[dict[str, Any]]:
    """Without a last line that a kill cut short."""
    text = run.metrics_file.read_text(encoding="utf-8") if run.metrics_file.exists() else ""
    try:
        return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
    except json.JSONDecodeError as error:
        raise InputError(f"{run.metrics_file} has a damaged line, which you may delete: {error.doc[:60]!r}") from error
