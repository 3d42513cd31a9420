"""Holds one implementation of attention against the reference, at a size where the full matrix would not fit.

The reference runs on a sample of the queries. Only those get a cotangent, so it gives the whole of dk and dv too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention import reference
from attnlab.attention.inputs import AttentionInputs

CHECKED_QUERIES = 96
HEAD_ENTROPY_BITS = 0.01  # the most by which a head's mean entropy may be wrong


class Inputs(NamedTuple):
    """The arrays of a call."""

    q: Float[Array, "batch queries heads dim"]
    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads value_dim"]
    segment_ids: Int[Array, "batch keys"] | None

    @property
    def out_shape(self) -> jax.ShapeDtypeStruct:
        """The shape and the type of the output, and so of its cotangent."""
        batch, queries, heads, _ = self.q.shape
        return jax.ShapeDtypeStruct((batch, queries, heads, self.v.shape[3]), self.q.dtype)


class Results(NamedTuple):
    """What an implementation gives. Whatever is None goes unchecked."""

    output: Float[Array, "batch queries heads value_dim"]
    entropy: Float[Array, "batch heads queries"] | None = None
    max_logit: Float[Array, "batch heads queries"] | None = None
    dq: Array | None = None
    dk: Array | None = None
    dv: Array | None = None


type Attend = Callable[[Inputs], tuple]  # gives the output, and then any of the entropy and the largest logit
type Rows = Int[np.ndarray, "rows"]  # the sample of queries


class Trial:
    """Compiles `forward` and `both` passes when it is made, and allocates nothing.

    Args:
        prepare: gives the reference its inputs.
        attend: the implementation.
        shapes: the arrays that it will be run on, or their shapes.
        attend_forward: another variant of the implementation, for `forward` to run.
        entropy_gradient: take the gradients of a loss that depends on the entropy as well as on the output.
    """

    def __init__(
        self,
        prepare: Callable[[Inputs], AttentionInputs],
        attend: Attend,
        shapes: Inputs,
        *,
        attend_forward: Attend | None = None,
        entropy_gradient: bool = False,
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        queries = shapes.q.shape[1]
        random_rows = np.random.default_rng(0).integers(queries, size=CHECKED_QUERIES)
        self.rows = np.unique([0, *random_rows, queries - 1])

        def compiled(function: Callable, *arguments: Any) -> jax.stages.Compiled:
            return jax.jit(function).lower(*arguments).compile(compiler_options)

        d_out = shapes.out_shape
        self.forward = compiled(lambda inputs: Results(*(attend_forward or attend)(inputs)), shapes)
        self.both = compiled(functools.partial(_both_passes, attend, entropy_gradient), shapes, d_out)
        self._truth = compiled(functools.partial(_truth, prepare, self.rows, entropy_gradient), shapes, d_out)
        self._sample = compiled(functools.partial(_sample, self.rows), self.both.out_info, self.forward.out_info)

    def check(self, inputs: Inputs, d_out: Float[Array, "batch queries heads value_dim"]) -> float:
        """Compares `both` and `forward` with the reference, and returns the number of visible pairs of query and key.

        Raises:
            AssertionError: if any result is wrong.
        """
        expected, sparse_d_out, visible = self._truth(inputs, d_out)
        sampled = self._sample(self.both(inputs, sparse_d_out), self.forward(inputs))
        of_both, of_forward, is_finite = jax.device_get(sampled)
        expected, visible = jax.device_get((expected, visible))
        if not is_finite:
            raise AssertionError("the results are not all finite.")
        row_weights = np.asarray(_row_weights(visible[:, self.rows]))
        tolerance = 1e-4 if d_out.dtype == jnp.float32 else 1e-2
        _compare(of_both, expected, row_weights, tolerance, "the")
        _compare(of_forward, expected, row_weights, tolerance, "the forward")
        return float(visible.sum(dtype=np.int64))


def require_close(actual: Any, expected: Any, tolerance: float, message: str) -> None:
    """Raises AssertionError with the message, unless the relative error in the 2-norm is within the tolerance."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-3)
    if not error <= tolerance:  # written so that NaN fails
        raise AssertionError(f"{message}: the relative error is {error:.2g}.")


def _compare(found: Results, expected: Results, row_weights: np.ndarray, tolerance: float, article: str) -> None:
    """Raises AssertionError for the first result that is wrong, in alphabetical order."""
    for name in sorted(Results._fields):
        actual, truth = getattr(found, name), getattr(expected, name)
        if actual is None:
            continue
        message = f"{article} {name} differs from the reference's"
        if name == "output":
            actual, truth = actual * row_weights, truth * row_weights
        if name == "max_logit":
            sees_nothing = np.isneginf(truth)
            if (np.isneginf(actual) != sees_nothing).any():
                raise AssertionError(f"{message} in which queries see no key.")
            actual, truth = actual[~sees_nothing], truth[~sees_nothing]
        require_close(actual, truth, tolerance, message)
        if name == "entropy" and (error := np.abs((actual - truth).mean(axis=(0, 2))).max()) > HEAD_ENTROPY_BITS:
            raise AssertionError(f"{article} entropy of a head differs from the reference's by {error:.2g} bits.")


def _row_weights(visible: Any) -> Any:
    """The factor for each query's output and cotangent, from the number of keys that it sees.

    The more keys a query averages, the smaller its output. Unweighted, an error in the late rows would go unnoticed
    beside the first ones. `visible` may be a NumPy or a JAX array.
    """
    return visible.clip(min=1)[..., None, None] ** 0.5


def _both_passes(attend: Attend, entropy_gradient: bool, inputs: Inputs, d_out: Array) -> Results:
    def differentiated(q: Array, k: Array, v: Array) -> tuple[tuple, Results]:
        results = Results(*attend(Inputs(q, k, v, inputs.segment_ids)))
        return (results.output, results.entropy if entropy_gradient else None), results

    _, vjp_fn, results = jax.vjp(differentiated, inputs.q, inputs.k, inputs.v, has_aux=True)
    # The entropy's cotangent lies on the same queries as the output's, and has about as much effect on dk.
    d_entropy = d_out.astype(jnp.float32).sum(axis=-1).mT if entropy_gradient else None
    dq, dk, dv = vjp_fn((d_out, d_entropy))
    return results._replace(dq=dq, dk=dk, dv=dv)


def _truth(
    prepare: Callable[[Inputs], AttentionInputs], rows: Rows, entropy_gradient: bool, inputs: Inputs, d_out: Array
) -> tuple[Results, Array, Int[Array, "batch queries"]]:
    """Runs the reference on the sampled queries.

    Returns:
        Its results, the cotangent of the whole output that gives the same gradients, and each query's number of keys.
    """

    def attend_on_rows(inputs: Inputs) -> tuple:
        result = reference.attend(_only_queries(prepare(inputs), rows))
        return result.out, result.entropy, result.max_logit

    visible = prepare(inputs).visible()
    d_rows = (d_out[:, rows] * _row_weights(visible[:, rows])).astype(d_out.dtype)
    results = _both_passes(attend_on_rows, entropy_gradient, inputs, d_rows)
    assert results.dq is not None
    return results._replace(dq=results.dq[:, rows]), jnp.zeros_like(d_out).at[:, rows].set(d_rows), visible


def _sample(rows: Rows, both: Results, forward: Results) -> tuple[Results, Results, Bool[Array, ""]]:
    """The part of each set of results that there is a truth for, and whether all the rest is finite too."""

    def on_rows(results: Results) -> Results:
        output, dq = jax.tree.map(lambda x: x[:, rows], (results.output, results.dq))
        entropy, max_logit = jax.tree.map(lambda x: x[..., rows], (results.entropy, results.max_logit))
        return results._replace(output=output, dq=dq, entropy=entropy, max_logit=max_logit)

    def is_finite(results: Results) -> Array:
        # The largest logit is rightly -inf for a query that sees no key.
        max_logit = jax.tree.map(lambda x: jnp.where(x == -jnp.inf, 0.0, x), results.max_logit)
        return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(results._replace(max_logit=max_logit))]).all()

    return on_rows(both), on_rows(forward), is_finite(both) & is_finite(forward)


def _only_queries(inputs: AttentionInputs, rows: Rows) -> AttentionInputs:
    def pick(x: Any) -> Array:
        return x[:, rows]

    parts = tuple(dataclasses.replace(part, start=pick(part.start), end=pick(part.end)) for part in inputs.parts)
    return dataclasses.replace(inputs, q=pick(inputs.q), queries=jax.tree.map(pick, inputs.queries), parts=parts)
