"""A sweep's report: the files that hold its tables and plots, and TensorBoard's HParams."""

import base64
import contextlib
import dataclasses
import html
from collections.abc import Sequence
from pathlib import Path

from tensorboardX import summary

from attnlab.errors import InputError
from attnlab.plots import to_png
from attnlab.reports import sweep_plots
from attnlab.reports.comparability import Conditions, comparable_groups, disagreements
from attnlab.reports.output import ledger_file, replace_output
from attnlab.reports.sweep_results import Result
from attnlab.reports.sweep_tables import MEASURES, Arms, result_tables, spreadsheet
from attnlab.reports.tables import Table, escape_markdown
from attnlab.training.metrics_writer import Events

_FILES = ("report.html", "results.md", "results.csv", *(f"plots/{name}.png" for name in sweep_plots.FIGURES))
_FOLDERS = ("plots", "hparams", "logs")
_HPARAMS_TAG = b"hparams/bits_per_byte"  # every events file that a sweep writes holds this


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """How one run of a sweep ended: with a result, or with the reason for its failure."""

    arm: str
    settings: dict[str, str]  # the arm's place on each axis of the grid
    seed: int
    folder: Path  # relative to the sweep's folder
    result: Result | None
    conditions: Conditions  # what another run must share for its result to compare with this one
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


def require_free_folder(folder: Path) -> None:
    """Refuses a folder that holds no sweep yet, and has files of the user's where the report would go."""
    taken = [name for name in _FOLDERS if (folder / name).exists() and not (folder / name).is_dir()]
    holds_a_sweep = ledger_file(folder, "sweep").exists() or any(folder.glob("*/seed_*/model.json"))
    if not holds_a_sweep:
        taken += [name for name in _FILES if (folder / name).exists()]
    if taken:
        raise InputError(f"{folder} has its own {taken[0]}, which a sweep would replace. Choose another --workdir.")


def write_report(folder: Path, outcomes: Sequence[Outcome]) -> str:
    """Writes every file of the report, and returns its tables as text. Only comparable runs share a table or a plot."""
    finished = [outcome for outcome in outcomes if outcome.result]
    conditions = [outcome.conditions for outcome in finished]
    groups = [[finished[index] for index in members] for members in comparable_groups(conditions)] or [[]]
    is_split = len(groups) > 1

    # An arm whose seeds all failed still has its row, in the first group.
    failed_arms = {outcome.arm for outcome in outcomes} - {outcome.arm for outcome in finished}
    first_group = [outcome for outcome in outcomes if outcome in groups[0] or outcome.arm in failed_arms]
    arms_by_group = [_by_arm(group) for group in (first_group, *groups[1:])]

    tables = []
    plots = {}
    for number, arms in enumerate(arms_by_group, start=1):
        tables += result_tables(arms, f", group {number}" if is_split else "")
        for name, figure in sweep_plots.figures(arms).items():
            if is_split:
                figure.suptitle(f"Group {number}")
            plots[f"{name}_group_{number}" if is_split else name] = to_png(figure)
    if failed := [[outcome.arm, outcome.seed, outcome.failure] for outcome in outcomes if outcome.result is None]:
        tables.append(Table("Failed runs", ["arm", "seed", "reason"], failed))

    note = "Mean ± standard deviation over seeds." if finished else "No run finished."
    if is_split:
        note += f" {groups_in_words(conditions)}"
    markdown = "\n\n".join([escape_markdown(note), *(table.markdown() for table in tables)]) + "\n"
    files = {
        "report.html": _page(folder.resolve().name, note, tables, plots).encode(),
        "results.md": markdown.encode(),
        "results.csv": spreadsheet(arms_by_group).csv().encode(),
        **{f"plots/{name}.png": png for name, png in plots.items()},
    }
    replace_output(folder, "sweep", files, _FILES)
    _remove_hparams(folder / "hparams")
    _write_hparams(folder / "hparams", groups)
    return "\n\n".join([note, *(table.text() for table in tables)])


def groups_in_words(conditions: Sequence[Conditions]) -> str:
    """Tells the user why the runs are reported in several groups."""
    return (
        f"The runs differ in {' and in '.join(disagreements(conditions))}, so they are reported in "
        f"{len(comparable_groups(conditions))} groups that do not compare. For one table, choose another --workdir."
    )


def _by_arm(outcomes: Sequence[Outcome]) -> Arms:
    arms: Arms = {}
    for outcome in outcomes:
        results = arms.setdefault(outcome.arm, [])
        if outcome.result:
            results.append(outcome.result)
    return arms


def _page(title: str, note: str, tables: Sequence[Table], plots: dict[str, bytes]) -> str:
    images = [
        f'<img alt="{name}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        for name, png in plots.items()
    ]
    body = "\n".join([*(table.html() for table in tables), *images])
    return _PAGE.format(title=html.escape(title), note=html.escape(note), body=body)


def _remove_hparams(folder: Path) -> None:
    """Removes the events that a sweep wrote here, those of arms that have left it too, and touches nothing else."""
    for path in list(folder.glob("*/seed_*/events.out.tfevents.*")):
        if _HPARAMS_TAG in path.read_bytes():
            path.unlink()
            with contextlib.suppress(OSError):  # a folder that holds other files stays
                path.parent.rmdir()
                path.parent.parent.rmdir()


def _write_hparams(folder: Path, groups: Sequence[Sequence[Outcome]]) -> None:
    """Writes each run's settings and measures for TensorBoard's HParams tab, leaving out measures that it lacks."""
    for number, group in enumerate(groups, start=1):
        for outcome in group:
            assert outcome.result is not None
            values = {name: measure.read(outcome.result) for name, measure in MEASURES.items()}
            metrics = {f"hparams/{name}": float(value) for name, value in values.items() if value is not None}
            settings = {"arm": outcome.arm, **outcome.settings, "seed": outcome.seed, "group": number}
            with Events(folder / outcome.folder, 0) as events:
                events.add(0, summary.hparams(settings, metrics))
                events.scalars(0, metrics)
