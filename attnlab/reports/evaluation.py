"""One model's evaluation, as text and as plots."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from attnlab.plots import Curve, curves, head_grid
from attnlab.reports.captions import context_range, model_caption, targets_caption, text_caption
from attnlab.reports.tables import Table

FIGURES = ("heads", "loss_by_position", "attention_by_distance", "extrapolation", "tasks", "passkey")
_SCORES = ("bits_per_byte", "perplexity", "loss", "accuracy", "tokens", "seq_len", "stride", "step")
_MEASURES = {
    "entropy_bits": "entropy, bits",
    "kl_from_uniform_bits": "KL from uniform, bits",
    "mean_distance": "mean distance",
    "mass_on_first_1": "mass on first key",
    "mass_on_first_16": "mass on first 16",
}


def as_text(results: dict[str, Any]) -> str:
    return "\n\n".join(table.text() for table in _tables(results))


def _tables(results: dict[str, Any]) -> Iterator[Table]:
    layers = results["layers"]
    rows: list[list[Any]] = [[name.replace("_", " "), results[name]] for name in _SCORES]
    yield Table("Scores", ["", "value"], rows, _caption(results))
    if "bleu" in results:
        yield _translation_table(results)
    yield _position_table(results)
    if heads := results.get("heads"):
        measures = np.stack([heads[name] for name in _MEASURES], axis=-1)
        rows = [
            [layer, head, *values]
            for layer, each in zip(layers, measures, strict=True)
            for head, values in enumerate(each)
        ]
        yield Table("Heads", ["layer", "head", *_MEASURES.values()], rows, _caption(heads))
    else:
        rows = [[layer, *row] for layer, row in zip(layers, results["entropy_bits"], strict=True)]
        header = ["layer", *(f"head {index}" for index in range(len(rows[0]) - 1))]
        yield Table("Attention entropy, bits", header, rows, _caption(results))
    if "extrapolation" in results:
        yield _extrapolation_table(results)
    if "tasks" in results:
        yield from _task_tables(results)
    if comparison := results.get("comparison"):
        rows = [["all", float(comparison["kl_bits"])]]
        if comparison["kl_bits_by_layer"] is not None:
            rows += map(list, zip(layers, comparison["kl_bits_by_layer"], strict=True))
        against = comparison["against"]
        caption = [*_caption(results["heads"]), model_caption(against["model"], "Against")]
        caption.append(targets_caption([against], "Its targets"))
        title = f"KL divergence of attention by distance, against {comparison['model']}"
        yield Table(title, ["layer", "bits"], rows, caption)


def _caption(scores: dict[str, Any]) -> list[str]:
    scaling = [f"RoPE: {scores['rope_scaling']}."] if scores["rope_scaling"] else []
    return [model_caption(scores["model"]), *scaling, *text_caption(scores["text"]), targets_caption([scores])]


def _notes_by_length(lengths: list[dict[str, Any]]) -> list[str]:
    """Each length's RoPE scaling, and why a length has no figure."""
    notes = []
    for each in lengths:
        if each.get("rope_scaling"):
            notes.append(f"RoPE at {each['context']:,}: {each['rope_scaling']}.")
        if "unsupported" in each:
            notes.append(f"Unsupported at {each['context']:,}: {each['unsupported']}")
    return list(dict.fromkeys(notes))


def _translation_table(results: dict[str, Any]) -> Table:
    caption = [model_caption(results["model"]), *text_caption(results["text"]), f"Metric: {results['bleu_signature']}."]
    if results["long_pairs"]:
        caption.append(
            f"{results['long_pairs']:,} of these pairs are longer than {results['seq_len']:,} tokens. "
            "BLEU counts them cut short, and the other scores leave them out."
        )
    return Table("Greedy translation", ["", "value"], [["bleu", results["bleu"]], ["pairs", results["pairs"]]], caption)


def _position_table(results: dict[str, Any]) -> Table:
    rows = []
    for group in itertools.batched(results["loss_by_position"], 4):
        tokens = [stretch["tokens"] for stretch in group]
        loss = np.average([stretch["loss"] for stretch in group], weights=tokens)
        rows.append([f"{group[0]['first']}-{group[-1]['last']}", loss, sum(tokens)])
    return Table("Loss by position", ["positions", "nats", "tokens"], rows, _caption(results))


def _extrapolation_table(results: dict[str, Any]) -> Table:
    lengths = results["extrapolation"]
    header = ["context", "of trained", "bits per byte", "perplexity", "entropy", "tokens", "real context"]
    rows = []
    for each in lengths:
        if "unsupported" in each:
            cells = ["unsupported", None, None, None, None]
        else:
            cells = [each[name] for name in ("bits_per_byte", "perplexity", "entropy_bits", "tokens")]
            cells.append(context_range([each]))
        rows.append([each["context"], f"{each['multiple']:.3g}x", *cells])
    caption = [model_caption(results["model"]), *text_caption(results["text"]), *_notes_by_length(lengths)]
    return Table("The same targets, with more context", header, rows, caption)


def _task_tables(results: dict[str, Any]) -> Iterator[Table]:
    tasks = results["tasks"]
    passkey = tasks["passkey"]

    def caption(names: list[str]) -> list[str]:
        lines = [model_caption(results["model"])]
        for name in names:
            if scored := [each for each in tasks[name]["lengths"] if "unsupported" not in each]:
                examples = f"{tasks[name]['examples']} examples{' at each depth' if name == 'passkey' else ''}"
                lines.append(targets_caption(scored, f"Answers to {examples} of {scored[0]['text']['name']}"))
        return [*lines, *_notes_by_length([each for name in names for each in tasks[name]["lengths"]])]

    contexts = [f"{each['context']:,}" for each in passkey["lengths"]]
    rows = [
        [name, f"{task['chance']:.2g}", *(each.get("accuracy", "unsupported") for each in task["lengths"])]
        for name, task in tasks.items()
    ]
    yield Table("Accuracy by context", ["task", "chance", *contexts], rows, caption(list(tasks)))
    rows = [[f"{depth:.0%}", *row] for depth, row in zip(passkey["depths"], _by_depth(passkey), strict=True)]
    yield Table("Passkey accuracy by depth and context", ["depth", *contexts], rows, caption(["passkey"]))


def figures(results: dict[str, Any]) -> dict[str, Figure]:
    """Those of `FIGURES` that the results have data for."""
    layers, heads = results["layers"], results.get("heads")
    panels = (
        {title: heads[name] for name, title in _MEASURES.items()}
        if heads
        else {"entropy, bits": results["entropy_bits"]}
    )
    by_position = position_curve("loss", results["loss_by_position"])
    drawn = {"heads": head_grid(layers, panels), "loss_by_position": curves([by_position], "position", "loss, nats")}
    if heads:
        profiles = [
            profile_curve(layer, each.mean(axis=0))
            for layer, each in zip(layers, heads["distance_profile"], strict=True)
        ]
        drawn["attention_by_distance"] = curves(profiles, "distance below", "share of attention", log_x=True)
    if lengths := results.get("extrapolation"):
        curve = length_curve("bits per byte", lengths, "bits_per_byte")
        drawn["extrapolation"] = curves([curve], "context", "bits per byte", log_x=True)
    if tasks := results.get("tasks"):
        each = [
            length_curve(f"{name} (chance {task['chance']:.2g})", task["lengths"], "accuracy")
            for name, task in tasks.items()
        ]
        drawn["tasks"] = curves(each, "context", "accuracy", log_x=True)
        passkey = tasks["passkey"]
        contexts = [x["context"] for x in passkey["lengths"]]
        each = [
            Curve(f"depth {depth:.0%}", contexts, row)
            for depth, row in zip(passkey["depths"], _by_depth(passkey), strict=True)
        ]
        drawn["passkey"] = curves(each, "context", "passkey accuracy", log_x=True)
    return drawn


def position_curve(label: str, stretches: list[dict[str, Any]]) -> Curve:
    return Curve(label, [(x["first"] + x["last"]) / 2 for x in stretches], [x["loss"] for x in stretches])


def length_curve(label: str, lengths: list[dict[str, Any]], measure: str) -> Curve:
    return Curve(label, [x["context"] for x in lengths], [x.get(measure, np.nan) for x in lengths])


def profile_curve(label: str, profile: np.ndarray) -> Curve:
    """Bin n holds the distances below 2^n."""
    return Curve(label, 2 ** np.arange(len(profile)), profile)


def _by_depth(passkey: dict[str, Any]) -> np.ndarray:
    return np.transpose([x.get("accuracy_by_depth", [np.nan] * len(passkey["depths"])) for x in passkey["lengths"]])
