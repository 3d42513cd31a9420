"""The backward pass for a few keys that very many queries see, as sink tokens are.

A fused kernel gives each tile of keys to one thread block, which would walk all of a document's queries alone. Here
each chunk of queries becomes a sequence of its own, with a copy of the few keys that it sees. The chunks run side by
side, and the copies' gradients are summed.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs, Result, pad_to_multiples

CHUNK = 1024  # queries


@dataclasses.dataclass(frozen=True)
class SpreadSinks:
    """For a problem with one span group, a `reach` and no bias."""

    kernel: Kernel
    run: int  # the spans of this many consecutive queries are empty or start at the same key. It divides CHUNK

    def forward(self, problem: KernelInputs, entropy: bool) -> Result:
        return self.kernel.forward(problem, entropy)

    def backward(self, problem: KernelInputs, upstream: Cotangents) -> Gradients:
        assert problem.reach is not None
        batch, queries = problem.q.shape[:2]
        start, end = (_in_chunks(x.mT).reshape(batch, -1, self.run) for x in (problem.start, problem.end))
        first_key = jnp.where(end > start, start, 0).max(axis=-1, keepdims=True)  # of each run
        copied = (first_key + jnp.arange(problem.reach)).reshape(batch, -1)
        rows = jnp.arange(batch)[:, None], jnp.minimum(copied, problem.k.shape[1] - 1)
        chunks = start.size // CHUNK

        def copies(x: Shaped[Array, "batch keys *rest"]) -> Shaped[Array, "chunks copies *rest"]:
            return x[rows].reshape(chunks, -1, *x.shape[2:])

        def summed(gradient: Array, like: Array) -> Array:
            """In float32, as a sink has a copy in every chunk. Each sum is gathered into its first copy."""
            gradient = gradient.reshape(batch, -1, *gradient.shape[2:]).astype(jnp.float32)
            count = copied.shape[1]
            owner = jnp.full(like.shape[:2], count).at[rows].min(jnp.arange(count))[rows]
            totals = jnp.zeros_like(gradient).at[rows[0], owner].add(gradient)
            return jnp.zeros_like(like).at[rows].add(totals.astype(like.dtype))

        first_copy = jnp.arange(start.shape[1])[:, None] % (CHUNK // self.run) * problem.reach
        chunk_start = jnp.broadcast_to(first_copy, start.shape)
        chunked = dataclasses.replace(
            problem,
            q=_in_chunks(problem.q),
            k=copies(problem.k),
            v=copies(problem.v),
            start=chunk_start.reshape(chunks, 1, CHUNK),
            end=(chunk_start + end - start).reshape(chunks, 1, CHUNK),
            query_positions=_in_chunks(problem.query_positions.mT).mT,
            key_positions=copies(problem.key_positions.mT).mT,
        )
        upstream = upstream._replace(out=None).folded(_in_chunks, lambda x: _in_chunks(x.mT).mT)
        gradients = self.kernel.backward(chunked, upstream)
        dq = gradients.q.reshape(batch, -1, *problem.q.shape[2:])[:, :queries]
        return Gradients(dq, summed(gradients.k, problem.k), summed(gradients.v, problem.v))


def _in_chunks(x: Shaped[Array, "batch queries *rest"]) -> Shaped[Array, "chunks CHUNK *rest"]:
    return pad_to_multiples(x, 1, CHUNK).reshape(-1, CHUNK, *x.shape[2:])
