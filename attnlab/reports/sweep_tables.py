"""The tables of a sweep. Each takes the results of comparable runs, and says what they were computed from."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnlab.reports.captions import context_range, number_range, targets_caption, text_caption, weights_in_words
from attnlab.reports.sweep_results import Result
from attnlab.reports.tables import Table

type Arms = dict[str, list[Result]]  # each arm's results, one for each seed that finished


def known_mean(values: Any, axis: Any = None) -> Any:
    """Over the entries that are known. NaN if none is."""
    return np.ma.filled(np.ma.masked_invalid(np.array(values, float)).mean(axis=axis), np.nan)[()]


class Measure(NamedTuple):
    heading: str
    places: int  # after the decimal point
    read: Callable[[Result], float]


MEASURES = {
    "bits_per_byte": Measure("bits per byte", 3, lambda result: result["bits_per_byte"]),
    "accuracy": Measure("accuracy", 3, lambda result: result["accuracy"]),
    "entropy_bits": Measure("entropy, bits", 2, lambda result: known_mean(result["entropy_bits"])),
    "entropy_share": Measure("entropy share", 2, lambda result: known_mean(result["entropy_share"])),
    "mean_distance": Measure("mean distance", 1, lambda result: known_mean(result["heads"]["mean_distance"])),
    "parameters": Measure("parameters", 0, lambda result: result["parameters"]),
    "tokens_per_second": Measure("tokens/s", 0, lambda result: result["tokens_per_second"]),
    "memory_mb": Measure("memory, MB", 0, lambda result: result["memory_bytes"] / 1e6),
}
# What the grid may vary, and an arm's name may not show. Each gets a column in a table whose arms differ in it.
_SETTINGS = {
    "steps": Measure("steps", 0, lambda result: result["training"]["steps"]),
    "batch_size": Measure("batch size", 0, lambda result: result["training"]["batch_size"]),
    "mean_context": Measure("mean context", 0, lambda result: result["real_context"]["mean"]),
}
_BY_CONTEXT = ("bits_per_byte", "entropy_bits")


def result_tables(arms: Arms, title_suffix: str = "") -> list[Table]:
    results = [result for seeds in arms.values() for result in seeds]
    varied = [setting for setting in _SETTINGS.values() if len(set(map(setting.read, results))) > 1]
    columns = [*varied, *MEASURES.values()]
    rows = [
        [name, len(seeds), *(_with_spread([*map(column.read, seeds)], column.places) for column in columns)]
        for name, seeds in arms.items()
    ]
    caption = []
    if results:
        caption = [
            *_training_caption(results),
            *text_caption(results[0]["text"]),
            targets_caption(results),
            targets_caption([result["heads"] for result in results], "Targets of the mean distance"),
        ]
    tables = [Table(f"Results{title_suffix}", ["arm", "seeds", *(each.heading for each in columns)], rows, caption)]
    if longer := {name: seeds for name, seeds in arms.items() if seeds and seeds[0]["extrapolation"]}:
        tables += [_context_table(longer, measure, title_suffix) for measure in _BY_CONTEXT]
    return tables


def spreadsheet(groups: Sequence[Arms]) -> Table:
    rows = [
        _spreadsheet_row(name, seeds, number) for number, arms in enumerate(groups, 1) for name, seeds in arms.items()
    ]
    header = list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))
    return Table("", header, [[row.get(key) for key in header] for row in rows])


def mean_and_spread(values: Sequence[Any]) -> tuple[Any, Any]:
    """The spread is the sample standard deviation, which one seed does not have."""
    array = np.array(values, float)
    return array.mean(axis=0), array.std(axis=0, ddof=1) if len(array) > 1 else None


def _with_spread(values: Sequence[float | None], places: int) -> str:
    if not values or None in values:
        return "unsupported" if values else "-"
    mean, spread = mean_and_spread(values)
    return "-" if np.isnan(mean) else f"{mean:,.{places}f}" + (f" ± {spread:,.{places}f}" if spread else "")


def _training_caption(results: Sequence[Result]) -> list[str]:
    trainings = [result["training"] for result in results]
    steps, batch = (number_range(training[name] for training in trainings) for name in ("steps", "batch_size"))
    length, stride = (number_range(result[name] for result in results) for name in ("seq_len", "stride"))
    scored = f", of which the last {stride} are targets" if stride != length else ""
    devices = " and ".join(sorted({result["device"] for result in results}))
    lines = [f"Training: {steps} steps of {batch} rows of {length} tokens{scored}, on {devices}."]
    if bases := {training["base"]["fingerprint"]: training["base"] for training in trainings if training["base"]}:
        lines.append(f"Started from: {' and '.join(map(weights_in_words, bases.values()))}.")
    for earlier in trainings[0]["earlier_schedules"]:
        schedule = "another STEPS" if earlier["steps"] is None else f"STEPS={earlier['steps']}"
        lines.append(f"Up to step {earlier['until_step']:,}, the learning rate followed the schedule of {schedule}.")
    return lines


def _context_table(arms: Arms, measure: str, title_suffix: str) -> Table:
    """A column for each length of context. Arms that differ in SEQ_LEN fill different columns."""
    results = [result for seeds in arms.values() for result in seeds]
    entries = [entry for result in results for entry in result["extrapolation"]]
    contexts = sorted({entry["context"] for entry in entries})

    def at(context: int, among: Sequence[Result]) -> list[dict[str, Any]]:
        return [entry for result in among for entry in result["extrapolation"] if entry["context"] == context]

    def heading(context: int) -> str:
        multiples = {entry["multiple"] for entry in at(context, results)}
        return f"{context:,} ({multiples.pop():.3g}x)" if len(multiples) == 1 else f"{context:,}"

    places = MEASURES[measure].places
    rows = [
        [name, *(_with_spread([entry.get(measure) for entry in at(context, seeds)], places) for context in contexts)]
        for name, seeds in arms.items()
    ]
    trained = number_range(result["model"]["trained_length"] for result in results)
    caption = [*_training_caption(results), f"Multiples are of the trained length, {trained}."]
    caption += text_caption(results[0]["text"])
    if scored := [entry for entry in entries if "tokens" in entry]:
        columns = ([entry for entry in scored if entry["context"] == context] for context in contexts)
        ranges = "; ".join(context_range(column) for column in columns if column)
        caption.append(f"Targets: {scored[0]['tokens']:,} tokens. Their real contexts, column by column: {ranges}.")
    caption += dict.fromkeys(f"Unsupported: {entry['unsupported']}" for entry in entries if "unsupported" in entry)
    title = f"The same targets with more context{title_suffix}: {MEASURES[measure].heading}"
    return Table(title, ["arm", *map(heading, contexts)], rows, caption)


def _spreadsheet_row(name: str, seeds: list[Result], group: int) -> dict[str, Any]:
    row: dict[str, Any] = {"arm": name, "seeds": len(seeds)}
    columns: dict[str, Any] = {key: [*map(measure.read, seeds)] for key, measure in MEASURES.items()}
    facts: dict[str, Any] = {}
    if seeds:
        first = seeds[0]
        facts = {"group": group, "text": first["text"]["name"], "text_fingerprint": first["text"]["fingerprint"]}
        facts |= {"tokens": first["tokens"], "mean_distance_tokens": first["heads"]["tokens"]}
        facts |= {key: setting.read(first) for key, setting in _SETTINGS.items()}
        for entries in zip(*(result["extrapolation"] for result in seeds), strict=True):
            suffix = f"at_{entries[0]['context'] // first['seq_len']}x"
            columns |= {f"{key}_{suffix}": [entry.get(key) for entry in entries] for key in _BY_CONTEXT}
            facts |= {f"{key}_{suffix}": entries[0].get(key) for key in ("context", "tokens")}
    for key, values in columns.items():
        known = values and not np.isnan(np.array(values, float)).any()
        row[key], row[f"{key}_std"] = mean_and_spread(values) if known else (None, None)
    return row | facts
