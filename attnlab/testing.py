"""Checks for a new pattern, token mixer or position encoding. attnlab's own pass the same ones.

Each check raises AssertionError if it fails.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Int

from attnlab.attention import reference
from attnlab.attention.attend import attend
from attnlab.attention.backends import BackendName
from attnlab.attention.cache.layers import CacheSpec
from attnlab.attention.doctor.trial import require_close
from attnlab.attention.documents import positions_in_documents
from attnlab.attention.inputs import AttentionInputs, prepare
from attnlab.attention.patterns import Pattern
from attnlab.attention.promises import require_promises
from attnlab.attention.stats import Stats
from attnlab.errors import InputError
from attnlab.models import cached
from attnlab.models.build import abstract_model, build_model
from attnlab.models.cached import Padded
from attnlab.models.config import Model
from attnlab.models.context import Context
from attnlab.models.mixers.base import LayerMixer, ModelSpec
from attnlab.models.transformer import Transformer
from attnlab.models.weights import weights_of

type PlainMask = Callable[[Int[np.ndarray, "queries 1"], Int[np.ndarray, "keys"]], Bool[np.ndarray, "queries keys"]]


def check_pattern(
    pattern: Pattern, mask: PlainMask | None = None, *, length: int = 300, backend: BackendName = "auto"
) -> None:
    """The parts keep their promises, and output, entropy and gradients match the reference, on packed documents.

    `mask(i, j)`, if given, says whether query i should see key j, both counted from their document's start.
    """
    bounds = [0, length // 7, length - length // 9 - 1]  # two documents, and then padding
    segment_ids = jnp.asarray(np.searchsorted(bounds, np.arange(length), side="right")[None] % 3)
    q, k, v, d_out = (
        jax.random.normal(jax.random.key(seed), (1, length, heads, 16)) for seed, heads in enumerate((4, 2, 2, 4))
    )
    try:
        inputs = prepare(q, k, v, pattern, segment_ids=segment_ids)
        require_promises(pattern, inputs.parts, inputs.queries)  # `prepare` trusts attnlab's own patterns
    except InputError as error:
        raise AssertionError(str(error)) from error
    if mask is not None:
        actual_mask = np.asarray(reference.mask(inputs))[0]
        for start, end in itertools.pairwise(bounds):
            index = np.arange(end - start)
            differs = actual_mask[start:end, start:end] != mask(index[:, None], index)
            _require_none(differs, "The pattern and the mask differ at query {} and key {} of a document.")

    @jax.jit(static_argnums=(0, 1))
    def both_passes(backend: BackendName, dtype: Any, *qkv: Array) -> tuple:
        def forward(q: Array, k: Array, v: Array) -> tuple[Array, Stats]:
            return attend(q, k, v, pattern, segment_ids=segment_ids, backend=backend, return_stats=True)

        out, vjp_fn, stats = jax.vjp(forward, *(x.astype(dtype) for x in qkv), has_aux=True)
        return out, stats.entropy, *vjp_fn(d_out.astype(dtype))

    dtype = jnp.bfloat16 if backend == "pallas" else jnp.float32
    tolerance = 1e-2 if backend == "pallas" else 1e-4
    results = both_passes(backend, dtype, q, k, v)
    expected_results = both_passes("reference", dtype, q, k, v)
    for name, actual, expected in zip(("output", "entropy", "dq", "dk", "dv"), results, expected_results, strict=True):
        require_close(actual, expected, tolerance, f"The {name} differs from the reference's")


def check_attention(attention: LayerMixer | ModelSpec | None = None, *, length: int = 96, **settings: Any) -> None:
    """Runs all the checks below on a small model with this pattern or token mixer.

    `settings` are fields of `Model`, so `positions=` checks a position encoding.
    """
    small: dict[str, Any] = {"layers": 2, "width": 32, "heads": 2, "vocab_size": 64, "max_length": length}
    small["dtype"] = "float32"  # on every device, so that rounding hides no fault
    model = _without_zeros(build_model(Model(attention=attention, **(small | settings))))
    check_matches_reference(model, length)
    check_no_document_leak(model, length)
    if model.config.shape != "encoder":
        check_no_future_leak(model, length)
        check_cache(model, length)
    check_sinks_stream(model, length)


def check_matches_reference(model: Transformer, length: int = 96) -> None:
    """The output, and its gradient to the input, are the same on the reference backend."""
    x, segment_ids = _packed_input(model, length)
    reference_graphdef = nnx.graphdef(abstract_model(dataclasses.replace(model.config, backend="reference")))
    on_reference = nnx.merge(reference_graphdef, weights_of(model))
    all_outputs = np.ones((1, length), bool)
    results = _sensitivity(model, x, segment_ids, all_outputs)
    expected_results = _sensitivity(on_reference, x, segment_ids, all_outputs)
    for actual, expected in zip(results, expected_results, strict=True):
        require_close(actual, expected, _tolerance(model), "The model differs on the reference backend")


def check_no_future_leak(model: Transformer, length: int = 96) -> None:
    """The gradient of each output to every later input is exactly zero, and changing those changes nothing."""
    x, segment_ids = _packed_input(model, length)
    # Outputs inside a Prefix see ahead by design, and are never scored.
    is_scored = np.asarray(jax.jit(positions_in_documents)(segment_ids)) >= model.config.unscored_prefix
    # Row t keeps the input up to position t, and has noise after it. So the last row is the input itself.
    is_kept = np.tri(length, dtype=bool)
    noise = np.random.default_rng(1).standard_normal((length, *x.shape[1:]), np.float32)
    rows = np.where(is_kept[..., None], x, noise.astype(x.dtype))
    hidden, gradient = _sensitivity(model, rows, segment_ids, is_kept & is_scored)
    _require_none(~is_kept & (gradient != 0).any(axis=-1), "An output at or before {} depends on the later input {}.")
    compared = (is_kept & is_scored)[:, -hidden.shape[1] :, None]
    require_close(hidden * compared, hidden[-1] * compared, _tolerance(model), "Later inputs change earlier outputs")


def check_no_document_leak(model: Transformer, length: int = 96) -> None:
    """A document packed after another gives what it gives alone, and no gradient crosses between the two."""
    x, segment_ids = _packed_input(model, length)
    in_second = segment_ids == 2
    own_document = np.concatenate([in_second, ~in_second])  # one row for the outputs of each document
    packed, gradient = _sensitivity(model, x, segment_ids, own_document)
    crosses = ~own_document & (gradient != 0).any(axis=-1)
    _require_none(crosses.any(axis=0), "An output depends on input {}, which lies in another document.")

    second_document = x[:, int((~in_second).sum()) :]
    alone = jax.jit(_hidden, static_argnums=0)(*nnx.split(model), second_document, None)
    message = "A document's output changes when it is packed"
    require_close(packed[:1, -alone.shape[1] :], alone, _tolerance(model), message)


def check_cache(model: Transformer, length: int = 96) -> None:
    """If the model has a cache, reading through it as generation does gives what reading the whole text gives.

    Two prompts of unequal length are read in two chunks, and then the rest a token at a time. A model that has outputs
    for only its last positions, as Perceiver AR has, is skipped, since the two ways begin those at different tokens.
    """
    config = model.config
    if not cached.has_cache(model) or config.traits.max_outputs:
        return
    tokens = np.random.default_rng(0).integers(model.vocabulary.size, size=(2, length))
    text = Padded(jnp.asarray(tokens), jnp.array([[0], [length // 7 | 1]]))
    source = text if config.shape == "encoder_decoder" else None
    prompt = min(max(length // 2, length // 7 + config.unscored_prefix + 2), length)
    chunk_ends = [prompt] if config.unscored_prefix else [prompt // 2, prompt]  # no chunk may end inside a Prefix
    structure, weights = nnx.split(model)

    @jax.jit
    def both_ways(weights: Any) -> tuple[Array, Array]:
        model = nnx.merge(structure, weights)
        cache = cached.new_cache(model, CacheSpec(text.padding, length), source=source)
        pieces = []
        for start, end in itertools.pairwise([0, *chunk_ends]):
            cache, hidden = cached.extend(model, cache, text.tokens[:, start:end])
            pieces.append(hidden)
        single_tokens = text.tokens.T[prompt:, :, None]
        _, steps = jax.lax.scan(functools.partial(cached.extend, model), cache, single_tokens)
        pieces.append(steps[:, :, 0].swapaxes(0, 1))
        return jnp.concatenate(pieces, axis=1), cached.read_whole(model, text, source)

    try:
        actual, expected = (np.asarray(x)[np.asarray(text.segment_ids) > 0] for x in both_ways(weights))
    except InputError as error:
        raise AssertionError(f"The model cannot be read through a cache. {error}") from error
    message = (
        "The output changes when it is read through a cache. Either a layer's extend is wrong, "
        "or a layer or a position encoding must not set cacheable = True"
    )
    require_close(actual, expected, _tolerance(model), message)


def check_sinks_stream(model: Transformer, length: int = 96) -> None:
    """Once a window is full, its sinks see equal queries alike, whatever their positions.

    That fails if a layer's queries were not rotated by the function that `Attention.attend` turns them back with.
    """
    if model.add_positions.acts_on_embeddings():  # then no two positions have equal queries
        return

    def last_two_queries(inputs: AttentionInputs, stats: Stats) -> list[Array]:
        """The last two queries as the sinks see them, in each part whose window has filled by then."""
        return [
            part.viewpoint.q[0, -2:]
            for part in inputs.parts
            if part.viewpoint is not None and (part.max_position or 0) < length - 1
        ]

    tokens = jnp.zeros((1, length), jnp.int32)
    source: Any = {"source": tokens} if model.config.shape == "encoder_decoder" else {}

    @nnx.jit
    def read(model: Transformer) -> list[Array]:
        stats = model.read(tokens, probe=last_two_queries, **source).stats
        return [pair for layer in stats.values() for pair in layer.observed or ()]

    for pair in read(model):
        earlier, later = (x / (np.linalg.norm(x) or 1) for x in np.asarray(pair, np.float64))
        message = "Sinks see queries that turn with their position. Pass self.attend the layer's rotation as rotate="
        require_close(later, earlier, 10 * _tolerance(model), message)


def _without_zeros(model: Transformer) -> Transformer:
    """A weight that starts at zero, as a gate's often does, would hide whatever lies behind it from every check."""
    structure, trained, *others = nnx.split(model, nnx.Param, ...)
    rng = np.random.default_rng(3)

    def filled(weights: Array) -> Array:
        values = np.asarray(weights)
        return jnp.asarray(np.where(values == 0, rng.normal(0, 0.1, values.shape), values).astype(values.dtype))

    return nnx.merge(structure, jax.tree.map(filled, trained), *others)


def _packed_input(model: Transformer, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Embeddings of two documents. The first has an odd length, so that it ends in the middle of a chunk or stride."""
    x = 0.1 * np.random.default_rng(0).standard_normal((1, length, model.config.width))
    first_length = length // 3 | 1
    segment_ids = 1 + (np.arange(length)[None] >= first_length)
    return x.astype(jnp.dtype(model.config.dtype)), segment_ids


def _sensitivity(
    model: Transformer, x: np.ndarray, segment_ids: np.ndarray, outputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The hidden output, and the gradient to `x` of a random mixture of the chosen outputs.

    Rows are taken two at a time, so that all checks of a model share one compiled program.
    """
    structure, weights = nnx.split(model)
    count = len(outputs)
    x, segment_ids = (np.broadcast_to(each, (count, *each.shape[1:])) for each in (x, segment_ids))
    pairs = np.arange(count + count % 2).reshape(-1, 2) % count
    results = [_hidden_and_gradient(structure, weights, x[rows], segment_ids[rows], outputs[rows]) for rows in pairs]
    hidden, gradient = (np.concatenate(each)[:count].astype(np.float64) for each in zip(*results, strict=True))
    return hidden, gradient


@jax.jit(static_argnums=0)
def _hidden_and_gradient(
    structure: nnx.GraphDef, weights: Any, x: Array, segment_ids: Array, outputs: Array
) -> tuple[Array, Array]:
    def mixture(x: Array) -> tuple[Array, Array]:
        hidden = _hidden(structure, weights, x, segment_ids)
        direction = np.random.default_rng(2).standard_normal(hidden.shape[1:], np.float32)
        return (hidden * direction * outputs[:, -hidden.shape[1] :, None]).sum(), hidden

    gradient, hidden = jax.grad(mixture, has_aux=True)(x)
    return hidden, gradient


def _hidden(structure: nnx.GraphDef, weights: Any, x: Array, segment_ids: Array | None) -> Array:
    model = nnx.merge(structure, weights)
    context = Context.of(x.shape[1], segment_ids)
    source = {}
    if model.config.shape == "encoder_decoder":  # the same text for each document
        source = {
            "source": jnp.broadcast_to(context.positions % model.vocabulary.size, x.shape[:2]),
            "source_segment_ids": segment_ids,
        }
    return model.transform(x, context, None, **source).hidden


def _tolerance(model: Transformer) -> float:
    return 1e-4 if model.config.dtype == "float32" and jax.default_backend() == "cpu" else 2e-2


def _require_none(faults: np.ndarray, message: str) -> None:
    """Fails with the message, filled in with the indices of the first fault."""
    if faults.any():
        raise AssertionError(message.format(*np.argwhere(faults)[0]))
