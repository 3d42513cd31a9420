"""Walks a jaxpr. A score_mod is evaluated this way, and the Triton kernel's functions are written out this way."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from jax.extend import core


def interpret[Value](
    jaxpr: Any,
    arguments: Sequence[Value],
    on_constant: Callable[[Any], Value],
    on_equation: Callable[[Any, list[Value]], Sequence[Value]],
    inlined: Collection[str] = ("jit",),
) -> list[Value]:
    """The outputs of a jaxpr, under an interpretation that the two functions give.

    Args:
        arguments: a value for each of the jaxpr's constants, and then for each of its inputs.
        on_constant: gives the value of an array that is a literal, or a constant of an inlined jaxpr.
        on_equation: gives an equation's results, from the equation and the values of its inputs.
        inlined: the primitives that only call another jaxpr, which is then walked in their place.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, core.Literal)
        return on_constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        inputs = [read(atom) for atom in equation.invars]
        results: Sequence[Value]
        if equation.primitive.name in inlined:
            called: Any = next(core.jaxprs_in_params(equation.params))
            constants = [on_constant(constant) for constant in called.consts]
            results = interpret(called, [*constants, *inputs], on_constant, on_equation, inlined)
        else:
            results = on_equation(equation, inputs)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
