"""Holds one implementation of attention against the reference, at a size where the full matrix would not fit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnlab.attention import reference
from attnlab.attention.inputs import AttentionInputs

CHECKED_QUERIES = 96
HEAD_ENTROPY_BITS = 0.01  # the most by which a head's mean entropy may be wrong


class Inputs(NamedTuple):
    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads dim"]
    segment_ids: Int[Array, "batch keys"] | None


type Attend = Callable[[Inputs], tuple[Array, Array | None]]  # gives the output, and the entropy if it has any


class Trial:
    """Compiles `forward` and `both` passes when it is made, for inputs of these shapes, and allocates nothing.

    With `entropy_gradient`, the gradients are those of a loss that depends on the entropy as well as the output.
    """

    def __init__(
        self,
        make_call: Callable[[Inputs], AttentionInputs],
        attend: Attend,
        inputs: Inputs,
        *,
        entropy_in_both: bool = True,
        entropy_gradient: bool = False,
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        queries = inputs.q.shape[1]
        self.rows = np.unique([0, *np.random.default_rng(0).integers(queries, size=CHECKED_QUERIES), queries - 1])

        def compiled(function: Callable, *arguments: Any) -> jax.stages.Compiled:
            return jax.jit(function).lower(*arguments).compile(compiler_options)

        in_both = attend if entropy_in_both else lambda inputs: (attend(inputs)[0], None)
        self.forward = compiled(attend, inputs)
        self.both = compiled(functools.partial(_both_passes, in_both, entropy_gradient), inputs, inputs.q)
        self._truth = compiled(functools.partial(_truth, make_call, self.rows, entropy_gradient), inputs, inputs.q)
        self._sample = compiled(functools.partial(_sample, self.rows), self.both.out_info, self.forward.out_info)

    def check(self, inputs: Inputs, d_out: Float[Array, "batch queries heads dim"]) -> float:
        """Only some queries get a gradient, and the reference runs on those alone. Raises AssertionError.

        Returns the number of visible pairs.
        """
        expected, sparse_d_out, visible = self._truth(inputs, d_out)
        found, is_finite = jax.device_get(self._sample(self.both(inputs, sparse_d_out), self.forward(inputs)))
        expected, visible = jax.device_get((expected, visible))
        if not is_finite:
            raise AssertionError("the results are not all finite.")
        weight = np.sqrt(np.maximum(visible[:, self.rows, None, None], 1))  # as in `_truth`
        tolerance = 1e-4 if d_out.dtype == jnp.float32 else 1e-2
        for name in sorted(found, key=lambda name: name.startswith("forward")):
            actual = found[name]
            truth = expected[name.removeprefix("forward ")]
            if name.endswith("output"):
                actual, truth = actual * weight, truth * weight
            require_close(actual, truth, tolerance, f"the {name} differs from the reference's")
            error = np.abs((actual - truth).mean(axis=(0, 2))).max() if name.endswith("entropy") else 0
            if error > HEAD_ENTROPY_BITS:
                raise AssertionError(f"the {name} of a head differs from the reference's by {error:.2g} bits.")
        return float(visible.sum(dtype=np.int64))


def require_close(actual: Any, expected: Any, tolerance: float, message: str) -> None:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-3)
    if not error <= tolerance:
        raise AssertionError(f"{message}: the relative error is {error:.2g}.")


def _both_passes(attend: Attend, entropy_gradient: bool, inputs: Inputs, d_out: Array) -> dict[str, Array]:
    def of_tensors(q: Array, k: Array, v: Array) -> tuple[Array, Array | None]:
        return attend(Inputs(q, k, v, inputs.segment_ids))

    if entropy_gradient:
        (out, entropy), vjp_fn = jax.vjp(of_tensors, inputs.q, inputs.k, inputs.v)
        d_entropy = d_out.astype(jnp.float32).sum(axis=-1).mT  # on the same queries, and with as much effect on dk
        dq, dk, dv = vjp_fn((d_out, d_entropy))
    else:
        out, vjp_fn, entropy = jax.vjp(of_tensors, inputs.q, inputs.k, inputs.v, has_aux=True)
        dq, dk, dv = vjp_fn(d_out)
    return {"output": out, "entropy": entropy, "dq": dq, "dk": dk, "dv": dv}


def _truth(
    make_call: Callable[[Inputs], AttentionInputs],
    rows: Int[np.ndarray, "rows"],
    entropy_gradient: bool,
    inputs: Inputs,
    d_out: Array,
) -> tuple[dict[str, Array], Array, Int[Array, "batch queries"]]:
    """The reference's results on those rows, the gradient of the whole output that gives them, and visible keys.

    The more keys a query averages, the smaller its output. So each row is weighted by the root of their number, or an
    error in the late rows would go unnoticed beside the first ones.
    """

    def on_rows(inputs: Inputs) -> tuple[Array, Array]:
        result = reference.attend(_only_queries(make_call(inputs), rows))
        return result.out, result.entropy

    visible = make_call(inputs).visible()
    weighted = (d_out[:, rows] * jnp.sqrt(jnp.maximum(visible[:, rows, None, None], 1))).astype(d_out.dtype)
    results = _both_passes(on_rows, entropy_gradient, inputs, weighted)
    return results | {"dq": results["dq"][:, rows]}, jnp.zeros_like(d_out).at[:, rows].set(weighted), visible


def _sample(
    rows: Int[np.ndarray, "rows"], both: dict[str, Array], forward: tuple[Array, Array | None]
) -> tuple[dict[str, Array], Array]:
    """What there is a truth for, and whether all the rest is finite too."""
    given = both | {"forward output": forward[0], "forward entropy": forward[1]}
    results = {name: x for name, x in given.items() if x is not None}
    is_finite = jnp.stack([jnp.isfinite(x).all() for x in results.values()]).all()
    for name, x in results.items():
        if name not in ("dk", "dv"):
            results[name] = x[..., rows] if name.endswith("entropy") else x[:, rows]
    return results, is_finite


def _only_queries(call: AttentionInputs, rows: Int[np.ndarray, "rows"]) -> AttentionInputs:
    def pick(x: Any) -> Array:
        return x[:, rows]

    parts = tuple(dataclasses.replace(part, start=pick(part.start), end=pick(part.end)) for part in call.parts)
    return dataclasses.replace(call, q=pick(call.q), queries=jax.tree.map(pick, call.queries), parts=parts)
