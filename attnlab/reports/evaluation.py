"""One model's evaluation, as text and as plots."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from attnlab.pictures import Curve, curves, head_grid
from attnlab.reports.tables import Table

_SCORES = ("bits_per_byte", "perplexity", "loss", "accuracy", "bleu", "tokens", "seq_len", "stride", "step")
_MEASURES = {
    "entropy_bits": "entropy, bits",
    "kl_from_uniform_bits": "KL from uniform, bits",
    "mean_distance": "mean distance",
    "mass_on_first_1": "mass on first key",
    "mass_on_first_16": "mass on first 16",
}


def as_text(results: dict[str, Any]) -> str:
    lengths = [
        *results.get("extrapolation", ()),
        *(x for task in results.get("tasks", {}).values() for x in task["lengths"]),
    ]
    reasons = dict.fromkeys(f"Unsupported: {each['unsupported']}" for each in lengths if "unsupported" in each)
    return "\n\n".join([*(table.text() for table in _tables(results)), *reasons])


def _tables(results: dict[str, Any]) -> Iterator[Table]:
    layers = results["layers"]
    yield Table(
        "Scores", ["", "value"], [[name.replace("_", " "), results[name]] for name in _SCORES if name in results]
    )
    stretches = results["loss_by_position"]
    groups = [stretches[i : i + 4] for i in range(0, len(stretches), 4)]
    rows = [
        [
            f"{group[0]['first']}-{group[-1]['last']}",
            np.average([x["loss"] for x in group], weights=[x["tokens"] for x in group]),
        ]
        for group in groups
    ]
    yield Table("Loss by position", ["positions", "nats"], rows)
    if heads := results.get("heads"):
        measures = np.stack([heads[name] for name in _MEASURES], axis=-1)
        rows = [
            [layer, head, *values]
            for layer, each in zip(layers, measures, strict=True)
            for head, values in enumerate(each)
        ]
        yield Table("Heads", ["layer", "head", *_MEASURES.values()], rows)
    else:
        rows = [[layer, *row] for layer, row in zip(layers, results["entropy_bits"], strict=True)]
        yield Table("Attention entropy, bits", ["layer", *(f"head {i}" for i in range(len(rows[0]) - 1))], rows)
    if lengths := results.get("extrapolation"):
        names = ("bits_per_byte", "perplexity", "entropy_bits")
        rows = [[each["context"], *(each.get(name, "unsupported") for name in names)] for each in lengths]
        yield Table("The same targets, with more context", ["context", "bits per byte", "perplexity", "entropy"], rows)
    if tasks := results.get("tasks"):
        contexts = [f"{each['context']:,}" for each in tasks["passkey"]["lengths"]]
        rows = [
            [name, f"{task['chance']:.2g}", *(x.get("accuracy", "unsupported") for x in task["lengths"])]
            for name, task in tasks.items()
        ]
        yield Table("Accuracy by context", ["task", "chance", *contexts], rows)
        rows = [
            [f"{depth:.0%}", *row]
            for depth, row in zip(tasks["passkey"]["depths"], _by_depth(tasks["passkey"]), strict=True)
        ]
        yield Table("Passkey accuracy by depth and context", ["depth", *contexts], rows)
    if comparison := results.get("comparison"):
        by_layer = comparison["kl_bits_by_layer"]
        rows = [
            ["all", float(comparison["kl_bits"])],
            *map(list, zip(layers, [] if by_layer is None else by_layer, strict=False)),
        ]
        yield Table(f"KL divergence of attention by distance, against {comparison['model']}", ["layer", "bits"], rows)


def figures(results: dict[str, Any]) -> dict[str, Figure]:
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
