"""Writes a jnp function out as a Triton one, so that the softmax, dropout and a score_mod need no second version."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import triton
import triton.language as tl

from attnlab.kernels import jaxprs

_OPERATORS = {
    "add": "+",
    "add_any": "+",
    "sub": "-",
    "mul": "*",
    "rem": "%",  # as in XLA, a remainder takes the dividend's sign
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
_SAME_NAME = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "abs", "floor", "ceil", "sin", "cos", "erf")
_IDENTITIES = ("copy", "stop_gradient", "reshard")  # jnp adds a reshard when it is traced under a mesh
# The Triton expression for each primitive, as a format string of its inputs and its parameters.
_FORMS = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"tl.{name}({{0}})" for name in _SAME_NAME},
    **dict.fromkeys(_IDENTITIES, "{0}"),
    "neg": "-{0}",
    "not": "~{0}",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "clamp": "tl.minimum(tl.maximum({1}, {0}), {2})",
    "square": "{0} * {0}",
    "one_minus_square": "1 - {0} * {0}",
    "log1p": "tl.log(1 + {0})",
    "logistic": "1 / (1 + tl.exp(-{0}))",
    "tanh": "1 - 2 / (1 + tl.exp(2 * {0}))",
    "reduce_max": "tl.max({0}, {axes[0]})",
    "reduce_sum": "tl.sum({0}, {axes[0]})",
}
_TYPES = {"bool": "tl.int1", "int32": "tl.int32", "uint32": "tl.uint32", "float32": "tl.float32"}
_RIGHT_SHIFTS = {"int32": "shift_right_arithmetic", "uint32": "shift_right_logical"}  # what >> does to each type


def translate(function: Callable, *examples: jax.ShapeDtypeStruct) -> Any:
    """A Triton function with the same arguments, which returns the leaves of the result. It takes tiles of any size.

    Raises:
        NotImplementedError: if the function uses something that has no translation.
    """
    traced = jax.make_jaxpr(function)(*examples)
    lines: list[str] = []

    def write_line(equation: Any, inputs: list[str]) -> list[str]:
        name = f"value_{len(lines)}"
        lines.append(f"{name} = {_expression(equation, inputs)}")
        return [name]

    parameters = [f"argument_{index}" for index in range(len(examples))]
    arguments = [*map(_constant, traced.consts), *parameters]
    results = jaxprs.interpret(traced.jaxpr, arguments, _constant, write_line, inlined=("jit", "custom_jvp_call"))
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(results)}"])
    return _define(f"def translated({', '.join(parameters)}):\n{body}")


def _expression(equation: Any, inputs: Sequence[str]) -> str:
    """The Triton source for one equation, given the source for each of its inputs."""
    name = equation.primitive.name
    params = equation.params
    result = equation.outvars[0].aval
    match name, inputs:
        case "convert_element_type", [x]:
            return f"{x}.to({_type(result)})"
        case "broadcast_in_dim", [x]:  # Triton broadcasts by itself, once the axes are there
            kept_axes = params["broadcast_dimensions"]
            index = ", ".join(":" if axis in kept_axes else "None" for axis in range(result.ndim))
            return f"{x}[{index}]" if kept_axes else x
        case "div", [x, y]:
            return f"{x} / {y}" if result.dtype.kind == "f" else f"{x} // {y}"
        case "select_n", [condition, if_false, if_true] if equation.invars[0].aval.dtype == bool:
            return f"tl.where({condition}, {if_true}, {if_false})"
        case "integer_pow", [x] if params["y"]:
            power = " * ".join([x] * abs(params["y"]))
            return power if params["y"] > 0 else f"1 / ({power})"
        case "sign", [x]:
            return f"({x} > 0).to({_type(result)}) - ({x} < 0).to({_type(result)})"
        case _, [x, bits] if name == _RIGHT_SHIFTS.get(result.dtype.name):
            return f"{x} >> {bits}"
    if name not in _FORMS:
        raise NotImplementedError(f"it uses {name}")
    return _FORMS[name].format(*inputs, **params)


def _constant(array: Any) -> str:
    if not isinstance(array, np.ndarray) or array.ndim:
        raise NotImplementedError("it closes over arrays")
    value = array.item()
    number = repr(value) if np.isfinite(value) else f"float('{value}')"
    return f"tl.full((), {number}, {_type(array)})"


def _type(x: Any) -> str:
    if x.dtype.name not in _TYPES:
        raise NotImplementedError(f"it uses {x.dtype.name}")
    return _TYPES[x.dtype.name]


@functools.lru_cache(maxsize=256)
def _define(source: str) -> Any:
    """The Triton function with this source.

    Triton reads a function's source through linecache, and tells functions apart by their names.
    """
    name = f"translated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    source = source.replace("translated", name, 1)
    file = f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)  # it holds only the names above and numbers, never a user's text
    return triton.jit(scope[name])
