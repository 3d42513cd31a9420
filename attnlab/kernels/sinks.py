"""The backward pass for a few keys that very many queries see, such as sink tokens.

A fused kernel gives each block of keys to one thread block, which would walk all of a document's queries alone. Here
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
    """Wraps a kernel, for inputs that have one span group and a `reach`.

    Chunking changes the batch rows, so the inputs must have no bias, no mask and no dropout.
    """

    kernel: Kernel
    run: int  # among this many consecutive queries, all spans that are not empty have one start. It divides CHUNK

    def forward(self, inputs: KernelInputs, with_stats: bool) -> Result:
        return self.kernel.forward(inputs, with_stats)

    def backward(self, inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
        assert inputs.reach is not None
        batch, queries, heads, dim = inputs.q.shape
        keys = inputs.k.shape[1]
        start, end = (_in_chunks(x.mT).reshape(batch, -1, self.run) for x in (inputs.start, inputs.end))
        runs = start.shape[1]
        chunks = start.size // CHUNK

        # Each run of queries gets copies of the `reach` keys from its start on. `source` indexes their originals.
        first_key = jnp.where(end > start, start, 0).max(axis=-1, keepdims=True)
        copied_keys = (first_key + jnp.arange(inputs.reach)).reshape(batch, -1)
        batch_row = jnp.arange(batch)[:, None]
        source = batch_row, jnp.minimum(copied_keys, keys - 1)

        def copies(x: Shaped[Array, "batch keys *rest"]) -> Shaped[Array, "chunks copies *rest"]:
            return x[source].reshape(chunks, -1, *x.shape[2:])

        def sum_over_copies(gradient: Shaped[Array, "chunks copies *rest"], original: Array) -> Array:
            """A sink has a copy in every chunk, so the sum is taken in float32, in the place of its first copy."""
            gradient = gradient.reshape(batch, -1, *gradient.shape[2:]).astype(jnp.float32)
            count = copied_keys.shape[1]
            first_copy = jnp.full((batch, keys), count).at[source].min(jnp.arange(count))[source]
            totals = jnp.zeros_like(gradient).at[batch_row, first_copy].add(gradient)
            return jnp.zeros_like(original).at[source].add(totals.astype(original.dtype))

        run_in_chunk = jnp.arange(runs)[:, None] % (CHUNK // self.run)
        start_in_chunk = jnp.broadcast_to(run_in_chunk * inputs.reach, start.shape)
        chunked = dataclasses.replace(
            inputs,
            q=_in_chunks(inputs.q),
            k=copies(inputs.k),
            v=copies(inputs.v),
            start=start_in_chunk.reshape(chunks, 1, CHUNK),
            end=(start_in_chunk + end - start).reshape(chunks, 1, CHUNK),
            query_positions=_in_chunks(inputs.query_positions.mT).mT,
            key_positions=copies(inputs.key_positions.mT).mT,
        )
        cotangents = cotangents._replace(out=None).folded(_in_chunks, lambda x: _in_chunks(x.mT).mT)
        gradients = self.kernel.backward(chunked, cotangents)
        return Gradients(
            q=gradients.q.reshape(batch, -1, heads, dim)[:, :queries],
            k=sum_over_copies(gradients.k, inputs.k),
            v=sum_over_copies(gradients.v, inputs.v),
        )


def _in_chunks(x: Shaped[Array, "batch queries *rest"]) -> Shaped[Array, "chunks CHUNK *rest"]:
    return pad_to_multiples(x, 1, CHUNK).reshape(-1, CHUNK, *x.shape[2:])
