"""The text that the viewer shows for each token, latent and summary."""

from attnlab.data.tokenizers import Ids, Tokenizer
from attnlab.models.config import Model
from attnlab.models.mixers.linformer import Linformer

_LONGEST_RUN = 12  # of tokens that are text only together


def token_labels(tokenizer: Tokenizer, ids: Ids) -> list[str | None]:
    """Where tokens split a character, the first gets their joint text and the others None."""
    labels: list[str | None] = [*tokenizer.pieces(ids)]
    tokens = ids.tolist()
    partial = {token for token in set(tokens) if tokenizer.decode([token]).endswith("\ufffd")}
    for first, token in enumerate(tokens):
        if token in partial and labels[first] is not None:
            for end in range(first + 2, min(first + _LONGEST_RUN, len(tokens)) + 1):
                if "\ufffd" not in (text := tokenizer.decode(tokens[first:end])):
                    labels[first:end] = [text, *[None] * (end - first - 1)]
                    break
    return labels


def summary_labels(config: Model, layer: str, count: int) -> list[str]:
    """A causal Linformer's summaries are named by their chunk's tokens."""
    stack, _, index = layer.partition("_")
    spec = (config.encoder() if stack == "encoder" else config).layer(int(index)).attention
    if not (isinstance(spec, Linformer) and spec.causal):
        return [f"summary {row}" for row in range(count)]
    places = (divmod(row, spec.row_count) for row in range(count))
    return [f"{chunk * spec.chunk}-{(chunk + 1) * spec.chunk - 1} #{row}" for chunk, row in places]
