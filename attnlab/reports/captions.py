"""What a score was computed from, in the sentences that go with its table."""

from collections.abc import Iterable, Sequence

from attnlab.evaluation.provenance import Record

FINGERPRINT_DIGITS = 8


def model_caption(model: Record, label: str = "Model") -> str:
    changes = f", with {' and '.join(model['changes'])}" if model["changes"] else ""
    context = f"{model['trained_length']:,} tokens of context"
    return f"{label}: {weights_in_words(model)}, trained on up to {context}{changes}."


def weights_in_words(record: Record) -> str:
    """Names the weights of a model, or of the base that a run started from."""
    revision = record["revision"]
    if revision is None:
        version = ""
    elif isinstance(revision, int):
        version = f" at step {revision:,}"
    else:  # a commit on the Hub
        version = f" at {revision}"
    return f"{record['name']}{version} (weights {record['fingerprint'][:FINGERPRINT_DIGITS]})"


def text_caption(text: Record) -> list[str]:
    """Names a text, and warns if the model has trained on some of it or if the tokenizer loses some."""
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
    """From the shortest to the longest real context in some scores."""
    return number_range(each["real_context"][end] for each in scores for end in ("least", "most"))


def number_range(values: Iterable[float]) -> str:
    """The range of some values, such as "1 to 32", or one number if they all round to it."""
    values = list(values)
    least = f"{min(values):,.0f}"
    most = f"{max(values):,.0f}"
    return least if least == most else f"{least} to {most}"


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"
