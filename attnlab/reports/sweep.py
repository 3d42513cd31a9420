"""A sweep's tables, plots and TensorBoard HParams."""

import base64
import dataclasses
import html
import io
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tensorboardX import summary

from attnlab.pictures import Curve, curves
from attnlab.reports.evaluation import length_curve, position_curve, profile_curve
from attnlab.reports.tables import Table
from attnlab.storage.runs import replace_text
from attnlab.training.records import Events

type Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Outcome:
    arm: str
    settings: dict[str, str]
    seed: int
    folder: Path  # within the sweep's
    result: Result | None
    failure: str | None


def _mean(values: Any, axis: Any = None) -> Any:
    """Over the entries that are known. NaN if none is."""
    return np.ma.filled(np.ma.masked_invalid(np.array(values, float)).mean(axis=axis), np.nan)[()]


# name: (heading, decimal places, how to read it)
_MEASURES: dict[str, tuple[str, int, Callable[[Result], float]]] = {
    "bits_per_byte": ("bits per byte", 3, lambda result: result["bits_per_byte"]),
    "accuracy": ("accuracy", 3, lambda result: result["accuracy"]),
    "entropy_bits": ("entropy, bits", 2, lambda result: _mean(result["entropy_bits"])),
    "entropy_share": ("entropy share", 2, lambda result: _mean(result["entropy_share"])),
    "mean_distance": ("mean distance", 1, lambda result: _mean(result["heads"]["mean_distance"])),
    "parameters": ("parameters", 0, lambda result: result["parameters"]),
    "tokens_per_second": ("tokens/s", 0, lambda result: result["tokens_per_second"]),
    "memory_mb": ("memory, MB", 0, lambda result: result["memory_bytes"] / 1e6),
}

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 1180px; margin: 2em auto; padding: 0 1em; color: #1c2330 }}
table {{ border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }}
th, td {{ padding: .3em .6em }} th {{ border-bottom: 1px solid }} td {{ white-space: nowrap }}
h2 {{ font-size: 1.1em; margin-top: 1.8em }}
img {{ width: 580px; max-width: 100%; margin-top: 1.5em }}
</style>
<h1>{title}</h1><p>{note}</p>
{body}
</html>
"""


def write_report(folder: Path, outcomes: Sequence[Outcome]) -> str:
    """Writes every file of the report, and returns its tables as text."""
    arms: dict[str, list[Result]] = {}
    for outcome in outcomes:
        arms.setdefault(outcome.arm, []).extend([outcome.result] if outcome.result else [])
    finished = {name: results for name, results in arms.items() if results}
    tables, note = _tables(arms, outcomes), _note(finished)
    pictures = {name: _png(figure) for name, figure in _figures(finished).items()}
    (folder / "plots").mkdir(exist_ok=True)
    for name, png in pictures.items():
        (folder / "plots" / f"{name}.png").write_bytes(png)
    images = [
        f'<img alt="{name}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        for name, png in pictures.items()
    ]
    body = "\n".join([*(table.html() for table in tables), *images])
    replace_text(
        folder / "report.html",
        _PAGE.format(title=html.escape(folder.resolve().name), note=html.escape(note), body=body),
    )
    replace_text(folder / "results.md", "\n\n".join([note, *(table.markdown() for table in tables)]) + "\n")
    replace_text(folder / "results.csv", _spreadsheet(arms).csv())
    _write_hparams(folder / "hparams", outcomes)
    return "\n\n".join([note, *(table.text() for table in tables)])


def _mean_and_spread(values: Sequence[Any]) -> tuple[Any, Any]:
    """The spread is the sample standard deviation, which one seed does not have."""
    array = np.array(values, float)
    return array.mean(axis=0), array.std(axis=0, ddof=1) if len(array) > 1 else None


def _with_spread(values: Sequence[float | None], places: int) -> str:
    if not values or None in values:
        return "unsupported" if values else "-"
    mean, spread = _mean_and_spread(values)
    return "-" if np.isnan(mean) else f"{mean:,.{places}f}" + (f" ± {spread:,.{places}f}" if spread else "")


def _at_multiples(results: list[Result], measure: str) -> dict[int, list[float | None]]:
    lengths = zip(*(result["extrapolation"] for result in results), strict=True)
    return {seeds[0]["multiple"]: [each.get(measure) for each in seeds] for seeds in lengths}


def _tables(arms: dict[str, list[Result]], outcomes: Sequence[Outcome]) -> list[Table]:
    rows = [
        [name, len(results), *(_with_spread([*map(read, results)], places) for _, places, read in _MEASURES.values())]
        for name, results in arms.items()
    ]
    tables = [Table("Results", ["arm", "seeds", *(heading for heading, _, _ in _MEASURES.values())], rows)]
    for measure in ("bits_per_byte", "entropy_bits"):
        heading, places, _ = _MEASURES[measure]
        if longer := {name: found for name, results in arms.items() if (found := _at_multiples(results, measure))}:
            rows = [
                [name, *(_with_spread(seeds, places) for seeds in found.values())] for name, found in longer.items()
            ]
            header = ["arm", *(f"{multiple}x" for multiple in next(iter(longer.values())))]
            tables.append(Table(f"The same targets with more context: {heading}", header, rows))
    if failed := [[each.arm, each.seed, each.failure] for each in outcomes if each.result is None]:
        tables.append(Table("Failed runs", ["arm", "seed", "reason"], failed))
    return tables


def _note(arms: dict[str, list[Result]]) -> str:
    results = [result for each in arms.values() for result in each]
    if not results:
        return "No run finished."
    devices = " and ".join(sorted({result["device"] for result in results}))
    tokens = f"{results[0]['tokens']:,} validation tokens"
    return f"Mean ± standard deviation over seeds, on the same {tokens}. Trained on {devices}."


def _spreadsheet(arms: dict[str, list[Result]]) -> Table:
    rows = []
    for name, results in arms.items():
        columns: dict[str, Any] = {key: [*map(read, results)] for key, (_, _, read) in _MEASURES.items()}
        columns |= {f"bits_per_byte_at_{n}x": seeds for n, seeds in _at_multiples(results, "bits_per_byte").items()}
        row: dict[str, Any] = {"arm": name, "seeds": len(results)}
        for key, values in columns.items():
            known = values and not np.isnan(np.array(values, float)).any()
            row[key], row[f"{key}_std"] = _mean_and_spread(values) if known else (None, None)
        rows.append(row)
    header = list(dict.fromkeys(key for row in rows for key in row))
    return Table("", header, [[row.get(key) for key in header] for row in rows])


def _figures(arms: dict[str, list[Result]]) -> dict[str, Figure]:
    def draw(curve: Callable[[Result], Curve], x_label: str, y_label: str, log_x: bool = False) -> Figure:
        lines = []
        for name, results in arms.items():
            seeds = list(map(curve, results))
            shared = sorted(set.intersection(*(set(each.x) for each in seeds)))  # a seed may have been continued
            lines.append(
                Curve(
                    name,
                    shared,
                    *_mean_and_spread([np.array(each.y, float)[np.isin(each.x, shared)] for each in seeds]),
                )
            )
        return curves(lines, x_label, y_label, log_x)

    def in_training(measure: str) -> Callable[[Result], Curve]:
        return lambda result: Curve("", result["curves"]["step"], result["curves"][measure])

    def profile(result: Result) -> Curve:
        return profile_curve("", _mean(result["heads"]["distance_profile"], (0, 1)))

    if not arms:
        return {}
    figures = {
        "training_loss": draw(in_training("loss"), "step", "training loss, nats"),
        "training_entropy": draw(in_training("entropy_bits"), "step", "attention entropy, bits"),
        "loss_by_position": draw(
            lambda result: position_curve("", result["loss_by_position"]), "position", "loss, nats"
        ),
        "attention_by_distance": draw(profile, "distance below", "share of attention", log_x=True),
    }
    if next(iter(arms.values()))[0]["extrapolation"]:
        figures["extrapolation"] = draw(
            lambda result: length_curve("", result["extrapolation"], "bits_per_byte"), "context", "bits per byte", True
        )
    return figures


def _png(figure: Figure) -> bytes:
    figure.savefig(out := io.BytesIO(), format="png", dpi=130)
    return out.getvalue()


def _write_hparams(folder: Path, outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        if outcome.result is not None:
            metrics = {f"hparams/{name}": float(read(outcome.result)) for name, (_, _, read) in _MEASURES.items()}
            shutil.rmtree(folder / outcome.folder, ignore_errors=True)
            with Events(folder / outcome.folder, 0) as events:
                events.add(0, summary.hparams({"arm": outcome.arm, **outcome.settings, "seed": outcome.seed}, metrics))
                events.scalars(0, metrics)
