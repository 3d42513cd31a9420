"""The cross-entropy over the vocabulary with its gradient, a chunk at a time so that the full logits never exist."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from attnlab.evaluation.losses import Hidden, PerToken, Table, Targets, cross_entropy, cut_into_chunks, on_each_device
from attnlab.models.layers import logits
from attnlab.sharding import chunks

type OfLse = Callable[[Array], Array]  # applied to each element of the log-sum-exp


class LsePenalty(NamedTuple):
    """`coefficient * function(lse)` is added to each target's cross-entropy."""

    function: OfLse
    coefficient: Float[Array, ""] | float


class LossSums(NamedTuple):
    """Weighted sums over targets. Only `total` has a gradient."""

    total: Float[Array, ""]
    cross_entropy: Float[Array, ""]
    penalties: tuple[Float[Array, ""], ...]  # without their coefficients


def summed_loss(
    hidden: Hidden, table: Table, targets: Targets, weights: PerToken, penalties: Sequence[LsePenalty] = ()
) -> LossSums:
    """The sum over targets of `weights * (cross-entropy + penalties)`. Only `hidden` and `table` get gradients."""
    functions = tuple(penalty.function for penalty in penalties)
    penalty_weights = [weights * penalty.coefficient for penalty in penalties]

    def on_one_device(hidden: Hidden, table: Table, *per_token: Array) -> LossSums:
        sums = _fused_loss(functions, hidden, table, per_token)
        return jax.tree.map(lambda x: x.reshape(1, 1), sums)

    by_device = on_each_device(on_one_device, hidden, table, targets, weights, *penalty_weights)
    sums = jax.tree.map(jnp.sum, by_device)
    return lax.stop_gradient(sums)._replace(total=sums.total)


def vocabulary_lse(hidden: Hidden, table: Table) -> PerToken:
    """The log-sum-exp of each position's logits. Its gradient computes each chunk's logits again."""

    def on_one_device(hidden: Hidden, table: Table) -> PerToken:
        table = table.astype(jnp.float32)  # so that the chunks' gradients are summed in float32

        @jax.checkpoint
        def of_chunk(chunk_hidden: Hidden) -> PerToken:
            return jax.nn.logsumexp(logits(chunk_hidden, table), axis=-1)

        [hidden_chunks] = cut_into_chunks(table, hidden)
        return chunks.join(lax.map(of_chunk, hidden_chunks), hidden.shape[1])

    return on_each_device(on_one_device, hidden, table)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused_loss(functions: tuple[OfLse, ...], hidden: Hidden, table: Table, per_token: tuple[Array, ...]) -> LossSums:
    """`per_token` holds the targets, their weights, and their weights in each penalty."""
    sums, _ = _sums_and_gradients(functions, hidden, table, per_token)  # the compiler drops the unused gradients
    return sums


def _sums_and_gradients(
    functions: tuple[OfLse, ...], hidden: Hidden, table: Table, per_token: tuple[Array, ...]
) -> tuple[LossSums, tuple[Hidden, Table]]:
    """The forward pass. It takes the gradients while each chunk's logits are at hand, to compute those only once.

    With p the softmax, w a target's weight, and w_k its weight in the penalty f_k:

        d_logits = w · (p - one_hot(target)) + p · Σ w_k · f_k'(lse)
    """

    def add_chunk(d_table: Table, chunk: tuple[Array, ...]) -> tuple[Table, Any]:
        chunk_hidden, targets, weights, *penalty_weights = chunk
        chunk_logits = logits(chunk_hidden, table)
        losses, lse = cross_entropy(chunk_logits, targets)
        loss = (losses * weights).sum()
        probabilities = jnp.exp(chunk_logits - lse[..., None])
        d_logits = (probabilities - jax.nn.one_hot(targets, len(table))) * weights[..., None]

        total = loss
        penalties = []
        for function, penalty_weight in zip(functions, penalty_weights, strict=True):
            values, vjp_fn = jax.vjp(function, lse)
            [d_lse] = vjp_fn(penalty_weight)
            d_logits += probabilities * d_lse[..., None]
            total += (values * penalty_weight).sum()
            penalties.append((values * weights).sum())

        d_logits = d_logits.astype(chunk_hidden.dtype)
        d_table += jnp.einsum("btv,btw->vw", d_logits, chunk_hidden, preferred_element_type=jnp.float32)
        return d_table, (LossSums(total, loss, tuple(penalties)), d_logits @ table)

    zeros = jnp.zeros_like(table, jnp.float32)
    d_table, (by_chunk, d_hidden) = lax.scan(add_chunk, zeros, cut_into_chunks(table, hidden, *per_token))
    gradients = chunks.join(d_hidden, hidden.shape[1]), d_table.astype(table.dtype)
    return jax.tree.map(jnp.sum, by_chunk), gradients


def _scale_gradients(functions: tuple[OfLse, ...], gradients: tuple[Hidden, Table], cotangents: LossSums) -> Any:
    """The backward pass."""
    d_hidden, d_table = ((gradient * cotangents.total).astype(gradient.dtype) for gradient in gradients)
    return d_hidden, d_table, None


_fused_loss.defvjp(_sums_and_gradients, _scale_gradients)
