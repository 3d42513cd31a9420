"""Writes a jnp function out as a Triton one, so that the softmax and a user's score_mod need no second version."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import triton
import triton.language as tl
from jax.extend import core

_INFIX = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "shift_left": "<<"}
_INFIX |= {"shift_right_arithmetic": ">>", "rem": "%"}  # as in XLA, a remainder takes the dividend's sign
_FORMS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{
        name: f"tl.{name}({{0}})"
        for name in ("exp", "exp2", "log", "sqrt", "rsqrt", "abs", "floor", "ceil", "sin", "cos", "erf")
    },
    **dict.fromkeys(("copy", "stop_gradient", "reshard"), "{0}"),  # jnp adds a reshard when it is traced under a mesh
    "neg": "-{0}",
    "not": "~{0}",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "clamp": "tl.minimum(tl.maximum({1}, {0}), {2})",
    "square": "{0} * {0}",
    "one_minus_square": "1 - {0} * {0}",
    "log1p": "tl.log(1 + {0})",
    "log2": "tl.log2({0})",
    "logistic": "1 / (1 + tl.exp(-{0}))",
    "tanh": "1 - 2 / (1 + tl.exp(2 * {0}))",
    "reduce_max": "tl.max({0}, {axes[0]})",
    "reduce_sum": "tl.sum({0}, {axes[0]})",
}
_TYPES = {"bool": "tl.int1", "int32": "tl.int32", "float32": "tl.float32"}


def translate(function: Callable, *examples: jax.ShapeDtypeStruct) -> Any:
    """A Triton function of as many arguments, for tiles of any size. Raises NotImplementedError for what it lacks."""
    jaxpr, lines = jax.make_jaxpr(function)(*examples).jaxpr, list[str]()
    arguments = [f"argument_{index}" for index in range(len(examples))]
    lines.append(f"return {', '.join(_write(jaxpr, arguments, lines))}")
    return _define("\n    ".join([f"def translated({', '.join(arguments)}):", *lines]) + "\n")


def _write(jaxpr: Any, arguments: Sequence[str], lines: list[str]) -> list[str]:
    if jaxpr.constvars:
        raise NotImplementedError("it closes over arrays")
    names = dict(zip(jaxpr.invars, arguments, strict=True))

    def spell(atoms: Sequence[Any]) -> Iterator[str]:
        return (_constant(atom) if isinstance(atom, core.Literal) else names[atom] for atom in atoms)

    for equation in jaxpr.eqns:
        inputs = list(spell(equation.invars))
        if equation.primitive.name in ("jit", "custom_jvp_call"):
            results = _write(next(core.jaxprs_in_params(equation.params)), inputs, lines)
        else:
            results = [f"value_{len(lines)}"]
            lines.append(f"{results[0]} = {_expression(equation, inputs)}")
        names |= zip(equation.outvars, results, strict=True)
    return list(spell(jaxpr.outvars))


def _expression(equation: Any, inputs: Sequence[str]) -> str:
    name, options, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    if name == "convert_element_type":
        return f"{inputs[0]}.to({_type(result)})"
    if name == "broadcast_in_dim":  # Triton broadcasts by itself, once the axes are there
        axes = (":" if axis in options["broadcast_dimensions"] else "None" for axis in range(result.ndim))
        return f"{inputs[0]}[{', '.join(axes)}]" if options["broadcast_dimensions"] else inputs[0]
    if name == "div":
        return f"{inputs[0]} {'/' if result.dtype.kind == 'f' else '//'} {inputs[1]}"
    if name == "select_n" and equation.invars[0].aval.dtype == bool:
        return f"tl.where({inputs[0]}, {inputs[2]}, {inputs[1]})"
    if name == "integer_pow" and options["y"]:
        return f"{'1 / ' * (options['y'] < 0)}({' * '.join([inputs[0]] * abs(options['y']))})"
    if name == "sign":
        return f"({inputs[0]} > 0).to({_type(result)}) - ({inputs[0]} < 0).to({_type(result)})"
    if name not in _FORMS:
        raise NotImplementedError(f"it uses {name}")
    return _FORMS[name].format(*inputs, **options)


def _constant(literal: Any) -> str:
    value = np.asarray(literal.val).item()
    return f"tl.full((), {value if np.isfinite(value) else f'float({str(value)!r})'}, {_type(literal.aval)})"


def _type(aval: Any) -> str:
    if aval.dtype.name not in _TYPES:
        raise NotImplementedError(f"it uses {aval.dtype.name}")
    return _TYPES[aval.dtype.name]


@functools.lru_cache(maxsize=256)
def _define(source: str) -> Any:
    """Triton reads a function's source through linecache, and tells functions apart by their names."""
    name = f"translated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    source, file, scope = source.replace("translated", name, 1), f"<{name}>", {"tl": tl, "__name__": __name__}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)  # only the names above and numbers, never a user's text
    return triton.jit(scope[name])
