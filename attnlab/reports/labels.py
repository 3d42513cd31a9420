"""The text that the viewer shows for each token, latent and summary."""

from collections.abc import Mapping, Sequence
from typing import Any

from attnlab.data.tokenizers import Ids, Tokenizer
from attnlab.evaluation.maps import Axis
from attnlab.models.config import Model
from attnlab.models.sites import Site

_MOST_JOINED = 12  # the most tokens that are joined to make whole characters
_INCOMPLETE = "\ufffd"  # what part of a character decodes to


class Labels:
    """The lists of labels in a page. Axes that have the same labels share one list, which the page stores once."""

    def __init__(self, tokenizer: Tokenizer, texts: Mapping[str, Ids], config: Model) -> None:
        self.lists: list[Sequence[str | None]] = []
        self._texts = {name: token_labels(tokenizer, ids) for name, ids in texts.items()}
        self._latents_are_tokens = config.traits.max_outputs is not None

    def describe(self, axis: Axis, site: Site) -> dict[str, Any]:
        """An axis as the page's scripts read it. Its labels are those of the list `labels`, from `offset` on."""
        name = axis.name
        offset = 0
        labels: Sequence[str | None]
        if name == "summaries":
            labels = site.memory_labels(axis.length)
        elif name == "latents" and self._latents_are_tokens:
            labels = self._texts["tokens"]
            offset = len(labels) - axis.length
        elif name == "latents":
            labels = [f"latent {index}" for index in range(axis.length)]
        elif axis.length == len(self._texts[name]):
            labels = self._texts[name]
        else:  # the layer has pooled or added to its tokens, so nothing says which text a row stands for
            name = "rows"
            labels = [f"row {index}" for index in range(axis.length)]

        if labels not in self.lists:
            self.lists.append(labels)
        return {
            "name": name,
            "length": axis.length,
            "cell": axis.cell,
            "cells": axis.cells,
            "labels": self.lists.index(labels),
            "offset": offset,
            "isText": labels in self._texts.values(),
        }


def token_labels(tokenizer: Tokenizer, ids: Ids) -> list[str | None]:
    """Each token's text. Where tokens split a character, the first gets their joint text and the others None."""
    labels: list[str | None] = list(tokenizer.pieces(ids))
    tokens = ids.tolist()
    incomplete = {token for token in set(tokens) if tokenizer.decode([token]).endswith(_INCOMPLETE)}
    for first, token in enumerate(tokens):
        if token not in incomplete or labels[first] is None:
            continue
        for end in range(first + 2, min(first + _MOST_JOINED, len(tokens)) + 1):
            text = tokenizer.decode(tokens[first:end])
            if _INCOMPLETE not in text:
                labels[first] = text
                labels[first + 1 : end] = [None] * (end - first - 1)
                break
    return labels
