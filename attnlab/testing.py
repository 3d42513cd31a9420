"""Checks for a new pattern or attention layer: the same that attnlab's own pass. Each raises AssertionError."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Int

from attnlab.attention import reference
from attnlab.attention.attend import Stats, attend
from attnlab.attention.backends import BackendName
from attnlab.attention.call import prepare
from attnlab.attention.doctor.trial import require_close
from attnlab.attention.patterns import Pattern
from attnlab.models.build import abstract_model, build_model
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.transformer import Transformer
from attnlab.models.variants import LayerAttention, Perceiver
from attnlab.models.weights import weights_of

type PlainMask = Callable[[Int[np.ndarray, "queries 1"], Int[np.ndarray, "keys"]], Bool[np.ndarray, "queries keys"]]


def check_pattern(
    pattern: Pattern, mask: PlainMask | None = None, *, length: int = 300, backend: BackendName = "auto"
) -> None:
    """No key lies in two parts, and output, entropy and gradients match the reference, on packed documents.

    `mask(i, j)`, if given, says whether query i should see key j, both counted from their document's start.
    """
    bounds = [0, length // 7, length - length // 9 - 1]  # two documents, then padding
    segment_ids = jnp.asarray(np.searchsorted(bounds, np.arange(length), side="right")[None] % 3)
    q, k, v, d_out = (
        jax.random.normal(jax.random.key(i), (1, length, heads, 16)) for i, heads in enumerate((4, 2, 2, 4))
    )
    call = prepare(q, k, v, pattern, segment_ids=segment_ids)
    seen = np.asarray(reference.mask(call))[0]
    counts = np.asarray(dataclasses.replace(call, keep=None).visible())[0]
    _require_none(counts != seen.sum(axis=1), "Query {} sees a key through two parts.")
    for part in call.parts:
        first, stop = part.rows(call.queries.position[0])
        _require_none(
            np.asarray(stop - first)[0] > (part.reach or length), "Query {} sees more keys than a part's reach."
        )
        position, opens, live = (
            np.arange(length),
            np.asarray(call.queries.document_start[0]),
            np.asarray(stop > first)[0],
        )
        low, high = (np.asarray(row)[0] * part.step + position % part.step for row in (first, stop - 1))
        before, after = part.within or (length, length)
        broken = (
            (low < position - before)
            | (high > position + after)
            | (part.opening & (high >= opens + (part.reach or length)))
        )
        _require_none(live & broken, "Query {} sees a key that a part's `within` or `opening` rules out.")
    for start, end in itertools.pairwise(bounds) if mask else ():
        index = np.arange(end - start)
        wrong = seen[start:end, start:end] != mask(index[:, None], index)  # type: ignore[misc]
        _require_none(wrong, "The pattern and the mask differ at query {} and key {} of a document.")

    @jax.jit(static_argnums=(0, 1))
    def both_passes(backend: BackendName, dtype: Any, *qkv: Array) -> tuple:
        def forward(*qkv: Array) -> tuple[Array, Stats]:
            return attend(*qkv, pattern, segment_ids=segment_ids, backend=backend, return_stats=True)  # type: ignore[call-overload]

        out, pull, stats = jax.vjp(forward, *(x.astype(dtype) for x in qkv), has_aux=True)
        return out, stats.entropy, *pull(d_out.astype(dtype))

    dtype, tolerance = (jnp.bfloat16, 1e-2) if backend == "pallas" else (jnp.float32, 1e-4)
    results = (both_passes(each, dtype, q, k, v) for each in (backend, "reference"))
    for name, actual, expected in zip(("output", "entropy", "dq", "dk", "dv"), *results, strict=True):
        require_close(actual, expected, tolerance, f"The {name} differs from the reference's")


def check_attention(attention: LayerAttention | Perceiver, *, length: int = 96, **settings: Any) -> None:
    """Runs the three checks below on a small model with this pattern or layer. `settings` are `Model`'s."""
    small: dict[str, Any] = {"layers": 2, "width": 32, "heads": 2, "vocab_size": 64, "max_length": length}
    small["dtype"] = "float32"  # on every device, so that rounding hides no fault
    model = build_model(Model(attention=attention, **(small | settings)))
    check_matches_reference(model, length)
    check_no_document_leak(model, length)
    if model.config.shape != "encoder":
        check_no_future_leak(model, length)


def check_matches_reference(model: Transformer, length: int = 96) -> None:
    """The output, and its gradient to the input, are the same on the reference backend."""
    x, segment_ids = _packed_input(model, length)
    twin = abstract_model(dataclasses.replace(model.config, backend="reference"))
    twin = nnx.merge(nnx.graphdef(twin), weights_of(model))
    everywhere = np.ones((1, length), bool)
    for actual, expected in zip(
        *(_sensitivity(each, x, segment_ids, everywhere) for each in (model, twin)), strict=True
    ):
        require_close(actual, expected, _tolerance(model), "The model differs on the reference backend")


def check_no_future_leak(model: Transformer, length: int = 96) -> None:
    """The gradient of each output to every later input is exactly zero, and changing those changes nothing."""
    x, segment_ids = _packed_input(model, length)
    cuts = np.arange(length)
    # Outputs inside a Prefix see ahead by design, and are never scored.
    predicts = np.asarray(Context.of(length, segment_ids).positions) >= model.config.unscored_prefix
    so_far = np.arange(length) <= cuts[:, None]
    # Row t keeps the input up to t, and has other input after it.
    noise = np.random.default_rng(1).standard_normal((length, *x.shape[1:]), np.float32)
    rows = jnp.where(so_far[..., None], x, noise.astype(x.dtype))
    hidden, gradient = _sensitivity(model, rows, jnp.repeat(segment_ids, length, axis=0), so_far & predicts)
    _require_none(~so_far & (gradient != 0).any(axis=-1), "An output at or before {} depends on the later input {}.")
    compared = (so_far & predicts)[:, -hidden.shape[1] :, None]
    require_close(hidden * compared, hidden[-1] * compared, _tolerance(model), "Later inputs change earlier outputs")


def check_no_document_leak(model: Transformer, length: int = 96) -> None:
    """A document packed after another gives what it gives alone, and no gradient crosses between the two."""
    x, segment_ids = _packed_input(model, length)
    start = int((segment_ids == 1).sum())
    second = np.asarray(segment_ids) == 2
    packed, gradient = _sensitivity(
        model, jnp.tile(x, (2, 1, 1)), jnp.tile(segment_ids, (2, 1)), np.concatenate([second, ~second])
    )
    crossing = np.concatenate([~second, second]) & (gradient != 0).any(axis=-1)
    _require_none(crossing.any(axis=0), "An output depends on input {}, which lies in another document.")
    alone, _ = _sensitivity(model, x[:, start:], None, second[:, start:])
    require_close(
        packed[:1, -alone.shape[1] :], alone, _tolerance(model), "A document's output changes when it is packed"
    )


def _packed_input(model: Transformer, length: int) -> tuple[Array, Array]:
    """Embeddings of two documents. The first has an odd length, so that it ends in the middle of a chunk or stride."""
    x = 0.1 * np.random.default_rng(0).standard_normal((1, length, model.config.width))
    return jnp.asarray(x, model.config.dtype), jnp.asarray(1 + (np.arange(length) >= (length // 3 | 1)))[None]


def _sensitivity(
    model: Transformer, x: Array, segment_ids: Array | None, outputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The hidden output, and the gradient to `x` of a random mixture of the chosen outputs."""
    structure, weights = nnx.split(model)
    source = {}
    if model.config.shape == "encoder_decoder":  # the same text for each document
        positions = Context.of(x.shape[1], segment_ids).positions
        source = {
            "source": jnp.broadcast_to(positions % model.vocabulary.size, x.shape[:2]),
            "source_segment_ids": segment_ids,
        }

    def mixture(x: Array, weights: Any) -> tuple[Array, Array]:
        hidden = nnx.merge(structure, weights).transform(x, Context.of(x.shape[1], segment_ids), None, **source).hidden
        direction = np.random.default_rng(2).standard_normal(hidden.shape[1:], np.float32)
        return (hidden * direction * outputs[:, -hidden.shape[1] :, None]).sum(), hidden

    gradient, hidden = jax.jit(jax.grad(mixture, has_aux=True))(x, weights)
    return np.asarray(hidden, np.float64), np.asarray(gradient, np.float64)


def _tolerance(model: Transformer) -> float:
    return 1e-4 if model.config.dtype == "float32" and jax.default_backend() == "cpu" else 2e-2


def _require_none(faults: np.ndarray, message: str) -> None:
    if faults.any():
        raise AssertionError(message.format(*np.argwhere(faults)[0]))
