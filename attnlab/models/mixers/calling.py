"""Calls a token mixer, and holds what it returns to the interface in `base.py`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnlab.attention.stats import Stats
from attnlab.errors import InputError
from attnlab.models.context import Context, StateSlot
from attnlab.models.mixers.base import Aux


class Report(NamedTuple):
    """What one mixer returned beside its output, in one form whichever form the mixer chose."""

    stats: dict[str, Stats]  # the name "" stands for a mixer's only statistics
    metrics: dict[str, Float[Array, ""]]
    losses: dict[str, Float[Array, ""]]


def call_mixer(
    mixer: Any, x: Float[Array, "batch length width"], context: Context
) -> tuple[Float[Array, "batch length width"], Report]:
    """The mixer's output and its report. In generation, it extends the mixer's state and reports nothing."""
    slot = context.state_slot
    context = dataclasses.replace(context, input=x, state_slot=None)
    name = type(mixer).__name__
    if isinstance(slot, StateSlot):
        y, state = _checked_pair(mixer.extend(x, context, slot.state), x, f"{name}.extend", "state")
        slot.state = _like_earlier_state(state, slot.state, name)
        return y, Report({}, {}, {})
    y, aux = _checked_pair(mixer(x, context), x, name, "None, Stats or Aux")
    if not isinstance(aux, Aux):
        aux = Aux(stats=aux)
    metrics = _token_means(aux.metrics, context, name)
    losses = _token_means(aux.losses, context, name)
    return y, Report(_named_stats(aux.stats, name), metrics, losses)


def _checked_pair(result: Any, x: Array, caller: str, second: str) -> tuple[Array, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"{caller} must return a pair: its output, and its {second}.")
    y, other = result
    if getattr(y, "shape", None) != x.shape:
        given = getattr(y, "shape", type(y).__name__)
        raise InputError(f"The output of {caller} must have the shape of its input, {x.shape}, not {given}.")
    return y, other


def _named_stats(stats: Any, mixer_name: str) -> dict[str, Stats]:
    if stats is None:
        return {}
    named = dict(stats) if isinstance(stats, Mapping) else {"": stats}
    for each in named.values():
        if not isinstance(each, Stats):
            raise InputError(
                f"{mixer_name} returns a {type(each).__name__} where Stats belong. "
                "Return other values as attnlab.Aux(metrics=..., losses=...)."
            )
    return named


def _token_means(values: Mapping[str, Any] | None, context: Context, mixer_name: str) -> dict[str, Float[Array, ""]]:
    """Each value as a float32 scalar. One that has an entry for each token is averaged without the padding."""
    if not isinstance(values, Mapping | None):
        raise InputError(f"The metrics and the losses of {mixer_name} must be dicts from a name to an array.")
    assert context.input is not None
    per_token = context.input.shape[:2]
    means = {}
    for name, value in (values or {}).items():
        value = jnp.asarray(value, jnp.float32)
        if value.shape == per_token:
            is_real = jnp.broadcast_to(context.is_real, per_token)
            value = jnp.where(is_real, value, 0).sum() / jnp.maximum(is_real.sum(), 1)
        if value.shape != ():
            raise InputError(
                f"{mixer_name} gives {name!r} the shape {value.shape}. "
                f"A metric or a loss must be a scalar, or [batch, length] = {per_token}."
            )
        means[name] = value
    return means


def _like_earlier_state(state: Any, earlier: Any, mixer_name: str) -> Any:
    """The decoding loop needs a state of fixed shapes and types, so each array is cast to its type in `init_state`."""
    shapes, earlier_shapes = (jax.tree.map(jnp.shape, each) for each in (state, earlier))
    if shapes != earlier_shapes:
        raise InputError(
            f"{mixer_name}.extend must keep the shapes of its state, {earlier_shapes}, but it returns {shapes}. "
            "Make room for spec.capacity tokens in init_state."
        )

    def cast(new: Array, old: Array) -> Array:
        dtype = jnp.result_type(old)
        return new if jnp.result_type(new) == dtype else jnp.asarray(new, dtype)

    return jax.tree.map(cast, state, earlier)
