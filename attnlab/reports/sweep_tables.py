"""The tables of a sweep. Each takes the results of comparable runs, and says what they were computed from."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnlab.reports.captions import context_range, number_range, targets_caption, text_caption, weights_in_words
from attnlab.reports.sweep_results import Result
from attnlab.reports.tables import Table

type Arms = dict[str, list[Result]]  # each arm's results, one for each seed that finished


class Measure(NamedTuple):
    """One column of a table."""

    heading: str
    decimals: int
    read: Callable[[Result], float | None]  # None if the run has no such value, as a recurrent model has no entropy


def _mean_of_known(by_layer: Iterable[Iterable[float | None]]) -> float | None:
    """The mean over the heads that have a value, in layers of any number of heads. None if no head has."""
    known = [value for heads in by_layer for value in heads if value is not None]
    return float(np.mean(known)) if known else None


MEASURES = {
    "bits_per_byte": Measure("bits per byte", 3, lambda result: result["bits_per_byte"]),
    "accuracy": Measure("accuracy", 3, lambda result: result["accuracy"]),
    "entropy_bits": Measure("entropy, bits", 2, lambda result: _mean_of_known(result["entropy_bits"])),
    "entropy_share": Measure("entropy share", 2, lambda result: _mean_of_known(result["entropy_share"])),
    "mean_distance": Measure("mean distance", 1, lambda result: _mean_of_known(result["heads"]["mean_distance"])),
    "parameters": Measure("parameters", 0, lambda result: result["parameters"]),
    "tokens_per_second": Measure("tokens/s", 0, lambda result: result["tokens_per_second"]),
    "memory_mb": Measure("memory, MB", 0, lambda result: result["memory_bytes"] / 1e6),
}
# The grid may vary these without an arm's name showing it. So each gets a column in a table whose arms differ in it.
_SETTINGS = {
    "steps": Measure("steps", 0, lambda result: result["training"]["steps"]),
    "batch_size": Measure("batch size", 0, lambda result: result["training"]["batch_size"]),
    "mean_context": Measure("mean context", 0, lambda result: result["real_context"]["mean"]),
}
_BY_CONTEXT = ("bits_per_byte", "entropy_bits")  # the measures that are taken at the longer contexts too


def result_tables(arms: Arms, title_suffix: str = "") -> list[Table]:
    """The main table, and then one for each measure that was taken at the longer contexts."""
    tables = [_main_table(arms, title_suffix)]
    extrapolated = {name: seeds for name, seeds in arms.items() if seeds and seeds[0]["extrapolation"]}
    for measure in _BY_CONTEXT:
        if any(MEASURES[measure].read(result) is not None for result in _all_results(extrapolated)):
            tables.append(_context_table(extrapolated, measure, title_suffix))
    return tables


def spreadsheet(groups: Sequence[Arms]) -> Table:
    """The table of results.csv, with a row for each arm in each group of comparable runs."""
    rows = []
    for group, arms in enumerate(groups, start=1):
        rows += [_spreadsheet_row(name, seeds, group) for name, seeds in arms.items()]
    fullest_first = sorted(rows, key=len, reverse=True)  # the row of an arm that failed lacks columns
    header = list(dict.fromkeys(column for row in fullest_first for column in row))
    return Table("", header, [[row.get(column) for column in header] for row in rows])


def mean_and_spread(values: Sequence[Any]) -> tuple[Any, Any]:
    """The mean over seeds, and their sample standard deviation, which is None for a single seed."""
    array = np.array(values, float)
    spread = array.std(axis=0, ddof=1) if len(array) > 1 else None
    return array.mean(axis=0), spread


def _all_results(arms: Arms) -> list[Result]:
    return [result for seeds in arms.values() for result in seeds]


def _cell(by_seed: Sequence[float | None], decimals: int) -> str:
    """The mean and spread as text, or a dash unless every seed has a value."""
    if not by_seed or None in by_seed:
        return "-"
    mean, spread = mean_and_spread(by_seed)
    return f"{mean:,.{decimals}f} ± {spread:,.{decimals}f}" if spread else f"{mean:,.{decimals}f}"


def _main_table(arms: Arms, title_suffix: str) -> Table:
    results = _all_results(arms)
    varied_settings = [setting for setting in _SETTINGS.values() if len(set(map(setting.read, results))) > 1]
    columns = [*varied_settings, *MEASURES.values()]
    rows = []
    for name, seeds in arms.items():
        cells = [_cell([column.read(result) for result in seeds], column.decimals) for column in columns]
        rows.append([name, len(seeds), *cells])

    caption = []
    if results:
        caption = [*_training_caption(results), *text_caption(results[0]["text"]), targets_caption(results)]
    if with_distances := [result["heads"] for result in results if MEASURES["mean_distance"].read(result) is not None]:
        caption.append(targets_caption(with_distances, "Targets of the mean distance"))
    return Table(f"Results{title_suffix}", ["arm", "seeds", *(column.heading for column in columns)], rows, caption)


def _training_caption(results: Sequence[Result]) -> list[str]:
    trainings = [result["training"] for result in results]
    steps = number_range(training["steps"] for training in trainings)
    batch_size = number_range(training["batch_size"] for training in trainings)
    length = number_range(result["seq_len"] for result in results)
    stride = number_range(result["stride"] for result in results)
    scored = f", of which the last {stride} are targets" if stride != length else ""
    devices = " and ".join(sorted({result["device"] for result in results}))
    lines = [f"Training: {steps} steps of {batch_size} rows of {length} tokens{scored}, on {devices}."]

    bases = {training["base"]["fingerprint"]: training["base"] for training in trainings if training["base"]}
    if bases:
        lines.append(f"Started from: {' and '.join(map(weights_in_words, bases.values()))}.")
    for earlier in trainings[0]["earlier_schedules"]:  # comparable runs all have the same
        schedule = "another STEPS" if earlier["steps"] is None else f"STEPS={earlier['steps']}"
        lines.append(f"Up to step {earlier['until_step']:,}, the learning rate followed the schedule of {schedule}.")
    return lines


def _context_table(arms: Arms, measure: str, title_suffix: str) -> Table:
    """A column for each length of context. Arms that differ in SEQ_LEN fill different columns."""
    results = _all_results(arms)
    contexts = sorted({entry["context"] for result in results for entry in result["extrapolation"]})

    def heading(context: int) -> str:
        multiples = {entry["multiple"] for entry in _entries_at(context, results)}
        return f"{context:,} ({multiples.pop():.3g}x)" if len(multiples) == 1 else f"{context:,}"

    def cell(context: int, seeds: Sequence[Result]) -> str:
        entries = _entries_at(context, seeds)
        if any("unsupported" in entry for entry in entries):
            return "unsupported"
        return _cell([entry[measure] for entry in entries], MEASURES[measure].decimals)

    rows = [[name, *(cell(context, seeds) for context in contexts)] for name, seeds in arms.items()]
    title = f"The same targets with more context{title_suffix}: {MEASURES[measure].heading}"
    return Table(title, ["arm", *map(heading, contexts)], rows, _context_caption(results, contexts))


def _context_caption(results: Sequence[Result], contexts: Sequence[int]) -> list[str]:
    trained = number_range(result["model"]["trained_length"] for result in results)
    caption = [*_training_caption(results), f"Multiples are of the trained length, {trained}."]
    caption += text_caption(results[0]["text"])

    scored_columns = []
    reasons = []
    for context in contexts:
        entries = _entries_at(context, results)
        reasons += [entry["unsupported"] for entry in entries if "unsupported" in entry]
        if scored := [entry for entry in entries if "unsupported" not in entry]:
            scored_columns.append(scored)
    if scored_columns:
        tokens = number_range(entry["tokens"] for column in scored_columns for entry in column)
        ranges = "; ".join(map(context_range, scored_columns))
        caption.append(f"Targets: {tokens} tokens. Their real contexts, column by column: {ranges}.")
    return caption + [f"Unsupported: {reason}" for reason in dict.fromkeys(reasons)]


def _entries_at(context: int, results: Sequence[Result]) -> list[dict[str, Any]]:
    """What each of those runs scored with that length of context, if it was tried at it."""
    return [entry for result in results for entry in result["extrapolation"] if entry["context"] == context]


def _spreadsheet_row(name: str, seeds: list[Result], group: int) -> dict[str, Any]:
    by_seed = {column: [measure.read(result) for result in seeds] for column, measure in MEASURES.items()}
    facts: dict[str, Any] = {}  # what all seeds have in common
    if seeds:
        first = seeds[0]
        facts = {
            "group": group,
            "text": first["text"]["name"],
            "text_fingerprint": first["text"]["fingerprint"],
            "tokens": first["tokens"],
            "mean_distance_tokens": first["heads"]["tokens"],
            **{column: setting.read(first) for column, setting in _SETTINGS.items()},
        }
        for entry in first["extrapolation"]:
            suffix = f"at_{entry['context'] // first['seq_len']}x"
            facts[f"context_{suffix}"] = entry["context"]
            facts[f"tokens_{suffix}"] = entry.get("tokens")
            for measure in _BY_CONTEXT:
                by_seed[f"{measure}_{suffix}"] = [each.get(measure) for each in _entries_at(entry["context"], seeds)]

    row: dict[str, Any] = {"arm": name, "seeds": len(seeds)}
    for column, values in by_seed.items():
        is_known = values and None not in values
        row[column], row[f"{column}_std"] = mean_and_spread(values) if is_known else (None, None)
    return row | facts
