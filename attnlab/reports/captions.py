"""What a score was computed from, in the sentences that go with its table."""

from collections.abc import Iterable, Sequence

from attnlab.evaluation.provenance import Record

FINGERPRINT_DIGITS = 8


def model_caption(model: Record, label: str = "Model") -> str:
    changes = f", with {' and '.join(model['changes'])}" if model["changes"] else ""
    return (
        f"{label}: {weights_in_words(model)}, trained on up to {model['trained_length']:,} tokens of context{changes}."
    )


def weights_in_words(record: Record) -> str:
    """Of a model, or of the base that a run started from."""
    revision = record["revision"]
    version = "" if revision is None else f" at step {revision:,}" if isinstance(revision, int) else f" at {revision}"
    return f"{record['name']}{version} (weights {record['fingerprint'][:FINGERPRINT_DIGITS]})"


def text_caption(text: Record) -> list[str]:
    lines = [f"Text: {text['name']} (fingerprint {text['fingerprint'][:FINGERPRINT_DIGITS]})."]
    if shared := text["shared_with_training"]:
        lines.append(f"{_percent(shared)} of it is in the training text too.")
    if lost := text["lost_share"]:
        lines.append(f"The tokenizer loses {_percent(lost)} of it, so bits per byte does not compare with another's.")
    return lines


def targets_caption(scores: Sequence[Record], label: str = "Targets") -> str:
    """The count and the real context of the targets of some scores. Where the scores differ, it gives the range."""
    tokens = number_range(each["tokens"] for each in scores)
    means = number_range(each["real_context"]["mean"] for each in scores)
    return f"{label}: {tokens} tokens, with {context_range(scores)} tokens of context (mean {means})."


def context_range(scores: Sequence[Record]) -> str:
    return number_range(each["real_context"][end] for each in scores for end in ("least", "most"))


def number_range(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:,.0f}" for value in (ordered[0], ordered[-1])))


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
