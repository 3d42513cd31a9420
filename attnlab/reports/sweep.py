"""A sweep's report: its tables, plots and TensorBoard HParams."""

import base64
import contextlib
import dataclasses
import html
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tensorboardX import summary

from attnlab.errors import InputError
from attnlab.plots import Curve, curves, to_png
from attnlab.reports.comparability import Conditions, comparable_groups, disagreements
from attnlab.reports.evaluation import length_curve, position_curve, profile_curve
from attnlab.reports.output import ledger_file, replace_output
from attnlab.reports.sweep_results import Result
from attnlab.reports.sweep_tables import MEASURES, Arms, known_mean, mean_and_spread, result_tables, spreadsheet
from attnlab.reports.tables import Table, escape_markdown
from attnlab.training.metrics_writer import Events

_FIGURES = ("training_loss", "training_entropy", "loss_by_position", "attention_by_distance", "extrapolation")
_FILES = ("report.html", "results.md", "results.csv", *(f"plots/{name}.png" for name in _FIGURES))
_FOLDERS = ("plots", "hparams", "logs")
_HPARAMS_TAG = b"hparams/bits_per_byte"  # every events file that a sweep writes holds this


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    arm: str
    settings: dict[str, str]
    seed: int
    folder: Path  # within the sweep's
    result: Result | None
    conditions: Conditions  # of the result
    failure: str | None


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


def require_room(folder: Path) -> None:
    """Refuses a folder that holds no sweep yet, and has files of the user's where the report would go."""
    taken = [name for name in _FOLDERS if (folder / name).exists() and not (folder / name).is_dir()]
    if not ledger_file(folder, "sweep").exists() and not any(folder.glob("*/seed_*/model.json")):
        taken += [name for name in _FILES if (folder / name).exists()]
    if taken:
        raise InputError(f"{folder} has its own {taken[0]}, which a sweep would replace. Choose another --workdir.")


def write_report(folder: Path, outcomes: Sequence[Outcome]) -> str:
    """Writes every file of the report, and returns its tables as text. Only comparable runs share a table or a plot."""
    finished = [outcome for outcome in outcomes if outcome.result]
    conditions = [outcome.conditions for outcome in finished]
    groups = [[finished[index] for index in members] for members in comparable_groups(conditions)] or [[]]
    grouped_arms = [_by_arm(group) for group in groups]
    # An arm whose seeds all failed still has its row.
    failed_arms = {outcome.arm for outcome in outcomes} - {outcome.arm for outcome in finished}
    grouped_arms[0] = _by_arm([each for each in outcomes if each in groups[0] or each.arm in failed_arms])

    tables = []
    plots = {}
    for number, arms in enumerate(grouped_arms, 1):
        tables += result_tables(arms, f", group {number}" if len(groups) > 1 else "")
        suffix = f"_group_{number}" if len(groups) > 1 else ""
        for name, figure in _figures(arms).items():
            if len(groups) > 1:
                figure.suptitle(f"Group {number}")
            plots[f"{name}{suffix}"] = to_png(figure)
    if failed := [[each.arm, each.seed, each.failure] for each in outcomes if each.result is None]:
        tables.append(Table("Failed runs", ["arm", "seed", "reason"], failed))

    note = "Mean ± standard deviation over seeds." if finished else "No run finished."
    if len(groups) > 1:
        note += f" {groups_in_words(conditions)}"
    texts = {
        "report.html": _page(folder.resolve().name, note, tables, plots),
        "results.md": "\n\n".join([escape_markdown(note), *(table.markdown() for table in tables)]) + "\n",
        "results.csv": spreadsheet(grouped_arms).csv(),
    }
    files = {name: text.encode() for name, text in texts.items()}
    replace_output(folder, "sweep", files | {f"plots/{name}.png": png for name, png in plots.items()}, _FILES)
    _write_hparams(folder / "hparams", groups)
    return "\n\n".join([note, *(table.text() for table in tables)])


def groups_in_words(conditions: Sequence[Conditions]) -> str:
    return (
        f"The runs differ in {' and in '.join(disagreements(conditions))}, so they are reported in "
        f"{len(comparable_groups(conditions))} groups that do not compare. For one table, choose another --workdir."
    )


def _by_arm(outcomes: Sequence[Outcome]) -> Arms:
    arms: Arms = {}
    for outcome in outcomes:
        arms.setdefault(outcome.arm, []).extend([outcome.result] if outcome.result else [])
    return arms


def _page(title: str, note: str, tables: Sequence[Table], plots: dict[str, bytes]) -> str:
    images = [
        f'<img alt="{name}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        for name, png in plots.items()
    ]
    body = "\n".join([*(table.html() for table in tables), *images])
    return _PAGE.format(title=html.escape(title), note=html.escape(note), body=body)


def _figures(arms: Arms) -> dict[str, Figure]:
    """Those of `_FIGURES` that the results have data for."""
    arms = {name: results for name, results in arms.items() if results}

    def draw(curve: Callable[[Result], Curve], x_label: str, y_label: str, log_x: bool = False) -> Figure:
        lines = []
        for name, results in arms.items():
            seeds = list(map(curve, results))
            shared = sorted(set.intersection(*(set(each.x) for each in seeds)))  # a seed may have been continued
            lines.append(
                Curve(
                    name,
                    shared,
                    *mean_and_spread([np.array(each.y, float)[np.isin(each.x, shared)] for each in seeds]),
                )
            )
        return curves(lines, x_label, y_label, log_x)

    def in_training(measure: str) -> Callable[[Result], Curve]:
        return lambda result: Curve("", result["curves"]["step"], result["curves"][measure])

    def profile(result: Result) -> Curve:
        return profile_curve("", known_mean(result["heads"]["distance_profile"], (0, 1)))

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


def _write_hparams(folder: Path, groups: Sequence[Sequence[Outcome]]) -> None:
    """Replaces the events that a sweep wrote here, those of arms that have left it too, and touches nothing else."""
    for path in list(folder.glob("*/seed_*/events.out.tfevents.*")):
        if _HPARAMS_TAG in path.read_bytes():
            path.unlink()
            with contextlib.suppress(OSError):  # a folder that holds other files stays
                path.parent.rmdir()
                path.parent.parent.rmdir()
    for number, group in enumerate(groups, 1):
        for outcome in group:
            assert outcome.result is not None
            metrics = {f"hparams/{name}": float(measure.read(outcome.result)) for name, measure in MEASURES.items()}
            settings = {"arm": outcome.arm, **outcome.settings, "seed": outcome.seed, "group": number}
            with Events(folder / outcome.folder, 0) as events:
                events.add(0, summary.hparams(settings, metrics))
                events.scalars(0, metrics)
