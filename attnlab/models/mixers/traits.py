"""The traits of each form that `Model.attention` may take, and whether they suit the model's shape."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from attnlab.attention.documents import Queries
from attnlab.attention.patterns import Pattern
from attnlab.errors import InputError
from attnlab.models.mixers.base import Mixer, MixerSpec, ModelSpec, Traits

if TYPE_CHECKING:
    from attnlab.models.config import Model


def traits_of(description: Any, config: "Model") -> Traits:
    """The traits of a pattern, a spec, or a layer class together with the patterns that it is given."""
    return Traits.combined([Traits(), *(_own_traits(part, config) for part in _components(description))])


def require_direction(description: Any, config: "Model") -> None:
    """Refuses a causal mixer in an encoder, and one that reads later tokens in a decoder."""
    for part in _components(description):
        traits = _own_traits(part, config)
        name = part.__name__ if isinstance(part, type) else part
        if config.shape == "encoder":
            if traits.causal:
                raise InputError(
                    f"{name} hides the text on the right, which an encoder needs. Use Full(), or causal=False."
                )
        elif traits.causal is False or (_is_pattern(part) and _sees_ahead(part, traits, config.max_length)):
            raise InputError(
                f"{name} lets a decoder see the tokens that it must predict. Use a causal form, or an encoder."
            )


def _components(description: Any) -> Iterator[Any]:
    """The description itself, or for a layer with settings, its class and each setting."""
    if isinstance(description, functools.partial):
        yield description.func
        yield from description.keywords.values()
    else:
        yield description


def _own_traits(component: Any, config: "Model") -> Traits:
    if isinstance(component, MixerSpec | ModelSpec) or (isinstance(component, type) and issubclass(component, Mixer)):
        return component.traits(config)
    if _is_pattern(component):
        # A pattern need not say that it is not causal, as `_sees_ahead` reads that off its spans.
        causal = True if getattr(component, "causal", None) is True else None
        return Traits(causal=causal, unscored_prefix=getattr(component, "unscored_prefix", 0))
    return Traits()


def _is_pattern(component: Any) -> bool:
    return isinstance(component, Pattern) and not isinstance(component, type)


def _sees_ahead(pattern: Pattern, traits: Traits, length: int) -> bool:
    """Whether a scored query sees a later key, in one document of that length."""
    position: Any = np.arange(length, dtype=np.int32)[None]
    queries = Queries(position, np.zeros_like(position), np.full_like(position, length))
    with jax.ensure_compile_time_eval():
        parts = [part for part in pattern.parts(queries) if part.memory is None]
    is_scored = position >= traits.unscored_prefix
    for part in parts:
        later_start = np.maximum(np.asarray(part.start), position + 1)
        first_later_key = later_start + (position - later_start) % part.step
        if np.any(is_scored & (first_later_key < np.minimum(np.asarray(part.end), length))):
            return True
    return False
