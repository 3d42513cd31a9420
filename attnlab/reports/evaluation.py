"""One model's evaluation, as text and as plots. `results` is the object that `attnlab eval --json` prints."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from attnlab.evaluation.reach import mean_profile
from attnlab.plots import Curve, curves, head_grid
from attnlab.reports.captions import context_range, model_caption, targets_caption, text_caption
from attnlab.reports.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = ("heads", "loss_by_position", "attention_by_distance", "extrapolation", "tasks", "passkey")
_SCORES = ("bits_per_byte", "perplexity", "loss", "accuracy", "tokens", "seq_len", "stride", "step")
_HEAD_HEADINGS = {
    "entropy_bits": "entropy, bits",
    "kl_from_uniform_bits": "KL from uniform, bits",
    "mean_distance": "mean distance",
    "mass_on_first_1": "mass on first key",
    "mass_on_first_16": "mass on first 16",
}
_RANGES_PER_ROW = 4  # the table of loss by position is coarser than the JSON and the plot


def as_text(results: dict[str, Any]) -> str:
    return "\n\n".join(table.text() for table in _tables(results))


def figures(results: dict[str, Any]) -> dict[str, Figure]:
    """Those of `FIGURES` that the results have data for."""
    by_position = position_curve("loss", results["loss_by_position"])
    drawn = {"loss_by_position": curves([by_position], "position", "loss, nats", legend=False)}
    drawn |= _head_figures(results)
    if lengths := results.get("extrapolation"):
        by_context = length_curve("bits per byte", lengths, "bits_per_byte")
        drawn["extrapolation"] = curves([by_context], "context", "bits per byte", log_x=True, legend=False)
    if tasks := results.get("tasks"):
        drawn |= _task_figures(tasks)
    return drawn


def position_curve(label: str, ranges: list[dict[str, Any]]) -> Curve:
    """The loss at the middle of each range of positions."""
    middles = [(each["first"] + each["last"]) / 2 for each in ranges]
    return Curve(label, middles, [each["loss"] for each in ranges])


def length_curve(label: str, lengths: list[dict[str, Any]], measure: str) -> Curve:
    """A measure against the context's length, with a gap where a length is unsupported."""
    return Curve(label, [each["context"] for each in lengths], [each.get(measure, np.nan) for each in lengths])


def profile_curve(label: str, profiles: list[Any]) -> Curve:
    """The mean distance profile of some layers, in which bin n holds distances below 2^n. Empty if they have none."""
    profile = mean_profile(profiles)
    if profile is None:
        return Curve(label, [], [])
    return Curve(label, 2 ** np.arange(len(profile)), profile)


def _tables(results: dict[str, Any]) -> Iterator[Table]:
    scores = [[name.replace("_", " "), results[name]] for name in _SCORES]
    notes = [] if results["layers"] else ["No layer of this model gives attention statistics."]
    yield Table("Scores", ["", "value"], scores, [*_caption(results), *notes])
    if "bleu" in results:
        yield _translation_table(results)
    yield _position_table(results)
    if results["layers"]:
        yield _heads_table(results["heads"]) if "heads" in results else _entropy_table(results)
    if results["metrics"]:
        yield Table("Layers' metrics", ["", "mean"], list(results["metrics"].items()), _caption(results))
    if "extrapolation" in results:
        yield _extrapolation_table(results)
    if "tasks" in results:
        yield from _task_tables(results)
    if "comparison" in results:
        yield _comparison_table(results["comparison"], results["heads"])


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
    for ranges in itertools.batched(results["loss_by_position"], _RANGES_PER_ROW):
        tokens = [each["tokens"] for each in ranges]
        loss = np.average([each["loss"] for each in ranges], weights=tokens)
        rows.append([f"{ranges[0]['first']}-{ranges[-1]['last']}", loss, sum(tokens)])
    return Table("Loss by position", ["positions", "nats", "tokens"], rows, _caption(results))


def _entropy_table(results: dict[str, Any]) -> Table:
    """A row for each layer, and a column for each head of the layer that has the most."""
    most_heads = max(len(entropies) for entropies in results["entropy_bits"])
    rows = []
    for layer, entropies in zip(results["layers"], results["entropy_bits"], strict=True):
        rows.append([layer, *entropies, *[None] * (most_heads - len(entropies))])
    header = ["layer", *(f"head {head}" for head in range(most_heads))]
    return Table("Attention entropy, bits", header, rows, _caption(results))


def _heads_table(heads: dict[str, Any]) -> Table:
    """A row for each head, and a column for each measure."""
    rows = []
    for index, layer in enumerate(heads["layers"]):
        for head in range(len(heads["entropy_bits"][index])):
            rows.append([layer, head, *(heads[measure][index][head] for measure in _HEAD_HEADINGS)])
    return Table("Heads", ["layer", "head", *_HEAD_HEADINGS.values()], rows, _caption(heads))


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
    contexts = [f"{each['context']:,}" for each in passkey["lengths"]]

    rows = []
    for name, task in tasks.items():
        accuracies = [each.get("accuracy", "unsupported") for each in task["lengths"]]
        rows.append([name, f"{task['chance']:.2g}", *accuracies])
    caption = _task_caption(results["model"], list(tasks.values()))
    yield Table("Accuracy by context", ["task", "chance", *contexts], rows, caption)

    rows = [[f"{depth:.0%}", *accuracies] for depth, accuracies in _accuracy_by_depth(passkey).items()]
    caption = _task_caption(results["model"], [passkey])
    yield Table("Passkey accuracy by depth and context", ["depth", *contexts], rows, caption)


def _task_caption(model: dict[str, Any], tasks: list[dict[str, Any]]) -> list[str]:
    lines = [model_caption(model)]
    for task in tasks:
        if scored := [each for each in task["lengths"] if "unsupported" not in each]:
            examples = f"{task['examples']} examples" + (" at each depth" if "depths" in task else "")
            lines.append(targets_caption(scored, f"Answers to {examples} of {scored[0]['text']['name']}"))
    return [*lines, *_notes_by_length([each for task in tasks for each in task["lengths"]])]


def _comparison_table(comparison: dict[str, Any], heads: dict[str, Any]) -> Table:
    rows = [("all", comparison["kl_bits"])]
    if comparison["kl_bits_by_layer"] is not None:
        rows += zip(heads["layers"], comparison["kl_bits_by_layer"], strict=True)
    against = comparison["against"]
    caption = [*_caption(heads), model_caption(against["model"], "Against"), targets_caption([against], "Its targets")]
    if np.isnan(comparison["kl_bits"]):
        caption.append("There is nothing to compare: at least one of the two has no attention by distance.")
    title = f"KL divergence of attention by distance, against {comparison['model']}"
    return Table(title, ["layer", "bits"], rows, caption)


def _head_figures(results: dict[str, Any]) -> dict[str, Figure]:
    """A measure that no layer has gets no panel, and a model without attention gets no figure."""
    heads = results.get("heads", results)  # without --heads there is only the entropy
    panels = {}
    for measure, heading in _HEAD_HEADINGS.items():
        if any(np.isfinite(values).any() for values in heads.get(measure, [])):
            panels[heading] = heads[measure]
    drawn = {"heads": head_grid(heads["layers"], panels)} if panels else {}

    if "distance_profile" in heads:
        by_layer = zip(heads["layers"], heads["distance_profile"], strict=True)
        lines = [profile_curve(layer, [profile]) for layer, profile in by_layer]
        if any(line.has_values for line in lines):
            drawn["attention_by_distance"] = curves(lines, "distance below", "share of attention", log_x=True)
    return drawn


def _task_figures(tasks: dict[str, Any]) -> dict[str, Figure]:
    by_task = [
        length_curve(f"{name} (chance {task['chance']:.2g})", task["lengths"], "accuracy")
        for name, task in tasks.items()
    ]
    passkey = tasks["passkey"]
    contexts = [each["context"] for each in passkey["lengths"]]
    by_depth = [
        Curve(f"depth {depth:.0%}", contexts, accuracies) for depth, accuracies in _accuracy_by_depth(passkey).items()
    ]
    return {
        "tasks": curves(by_task, "context", "accuracy", log_x=True),
        "passkey": curves(by_depth, "context", "passkey accuracy", log_x=True),
    }


def _accuracy_by_depth(passkey: dict[str, Any]) -> dict[float, list[float]]:
    """For each depth, the accuracy at each length. It is NaN at a length that is unsupported."""
    return {
        depth: [np.nan if "unsupported" in each else each["accuracy_by_depth"][index] for each in passkey["lengths"]]
        for index, depth in enumerate(passkey["depths"])
    }
