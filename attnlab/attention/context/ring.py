"""Ring attention (Liu et al. 2023): keys and values go round a ring of devices, and each merges what it finds.

The tokens are first striped, as in Striped Attention (Brandon et al. 2023): token i goes to device i % n. Every device
then has queries and keys from all over the sequence, so causal work is even at every step, whatever the documents.

A ring of n devices runs n kernels and n - 1 transfers. No transfer depends on the kernel of its own step, so XLA can
overlap the two. The steps that send less lie outside the loop, since a transfer under `lax.cond` overlaps nothing.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from attnlab.kernels import softmax
from attnlab.kernels.interface import Cotangents, Gradients, Kernel, KernelInputs, Result


class KVShard(NamedTuple):
    """The keys and values that one device holds at one step."""

    k: Float[Array, "batch keys kv_heads dim"]
    v: Float[Array, "batch keys kv_heads value_dim"]
    key_positions: Int[Array, "batch groups keys"]


@dataclasses.dataclass(frozen=True)
class Ring:
    """A kernel that runs another on the keys of every device along the mesh axis `axis`.

    Its inputs are this device's queries and keys, with spans that count the keys of all devices.
    """

    kernel: Kernel
    axis: Any

    def forward(self, inputs: KernelInputs, with_stats: bool) -> Result:
        layout = _StripedLayout(self.axis, inputs)

        @jax.jit  # so that the kernel is traced and lowered once
        def attend(step_inputs: KernelInputs) -> Result:
            return self.kernel.forward(step_inputs, with_stats)

        def add_step(so_far: Result, shard: KVShard, step: Array | int) -> Result:
            return softmax.merge([so_far, attend(layout.inputs_at(step, shard))])

        def loop_body(step: Array, carry: tuple[KVShard, Result]) -> tuple[KVShard, Result]:
            shard, so_far = carry
            return _send_to_next(shard, self.axis), add_step(so_far, shard, step)

        last_step = layout.devices - 1
        empty = softmax.nothing_seen(inputs.out_shape, split=not inputs.scoring.is_plain, with_stats=with_stats)
        shard, so_far = lax.fori_loop(0, last_step, loop_body, (layout.own_shard, empty))
        return add_step(so_far, shard, last_step).map(
            lambda out: layout.unstripe(out.astype(inputs.q.dtype), token_axis=1),
            lambda x: layout.unstripe(x, token_axis=2),
        )

    def backward(self, inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
        """The running sums of dk and dv follow their keys one step behind, so they travel while a kernel runs."""
        layout = _StripedLayout(self.axis, inputs)
        cotangents = cotangents._replace(out=None).folded(
            lambda x: layout.stripe(x, token_axis=1), lambda x: layout.stripe(x, token_axis=2)
        )

        @jax.jit  # so that the kernel is traced and lowered once
        def gradients(step_inputs: KernelInputs, cotangents: Cotangents) -> Gradients:
            return jax.tree.map(lambda x: x.astype(jnp.float32), self.kernel.backward(step_inputs, cotangents))

        def add_step(totals: Gradients, shard: KVShard, step: Array | int) -> Gradients:
            dk, dv = _send_to_next((totals.k, totals.v), self.axis)
            terms = gradients(layout.inputs_at(step, shard), cotangents)
            return jax.tree.map(jnp.add, totals._replace(k=dk, v=dv), terms)

        def loop_body(step: Array, carry: tuple[KVShard, Gradients]) -> tuple[KVShard, Gradients]:
            shard, totals = carry
            return _send_to_next(shard, self.axis), add_step(totals, shard, step)

        last_step = layout.devices - 1
        totals = gradients(layout.inputs_at(0, layout.own_shard), cotangents)
        shard = _send_to_next(layout.own_shard, self.axis)
        if last_step > 1:
            shard, totals = lax.fori_loop(1, last_step, loop_body, (shard, totals))
        if last_step > 0:
            totals = add_step(totals, shard, last_step)
        dtype = inputs.q.dtype
        return totals._replace(
            q=layout.unstripe(totals.q.astype(dtype), token_axis=1),
            k=layout.return_to_owners(totals.k.astype(dtype)),
            v=layout.return_to_owners(totals.v.astype(dtype)),
        )


def _send_to_next[T](tree: T, axis: Any) -> T:
    """Sends arrays to the next device of the ring, and returns those of the device before."""
    devices = lax.axis_size(axis)
    return lax.ppermute(tree, axis, [(source, (source + 1) % devices) for source in range(devices)])


class _StripedLayout:
    """A kernel's inputs, with token i on device i % n.

    If a shard's length does not divide by n, the tokens stay where they are. The result is the same, but causal work is
    then uneven.
    """

    def __init__(self, axis: Any, inputs: KernelInputs) -> None:
        self.axis = axis
        self.devices = lax.axis_size(axis)
        self.shard_length = inputs.k.shape[1]
        self.is_striped = inputs.q.shape[1] % self.devices == 0 and self.shard_length % self.devices == 0
        self.with_striped_queries = dataclasses.replace(
            inputs,
            q=self.stripe(inputs.q, token_axis=1),
            start=self.stripe(inputs.start, token_axis=2),
            end=self.stripe(inputs.end, token_axis=2),
            query_positions=self.stripe(inputs.query_positions, token_axis=2),
        )
        self.own_shard = KVShard(
            k=self.stripe(inputs.k, token_axis=1),
            v=self.stripe(inputs.v, token_axis=1),
            key_positions=self.stripe(inputs.key_positions, token_axis=2),
        )

    def stripe(self, x: Array, token_axis: int) -> Array:
        """Exchanges a shard of consecutive tokens for one of every n-th token."""
        if not self.is_striped:
            return x
        stripes = x.reshape(*x.shape[:token_axis], -1, self.devices, *x.shape[token_axis + 1 :])
        exchanged = lax.all_to_all(stripes, self.axis, split_axis=token_axis + 1, concat_axis=token_axis, tiled=True)
        return exchanged.reshape(x.shape)

    def unstripe(self, x: Array, token_axis: int, shift: int = 0) -> Array:
        """Undoes `stripe`, where device i holds the stripe i + `shift`."""
        if not self.is_striped:
            return x
        stripe = jnp.expand_dims(x, token_axis + 1)
        stripes = lax.all_to_all(stripe, self.axis, split_axis=token_axis, concat_axis=token_axis + 1, tiled=True)
        if shift:
            stripes = jnp.roll(stripes, shift, token_axis + 1)
        return stripes.reshape(x.shape)

    def return_to_owners(self, x: Float[Array, "batch keys kv_heads dim"]) -> Float[Array, "batch keys kv_heads dim"]:
        """Sends dk or dv to the device on which those keys began.

        After the last step, each device has the next one's stripe. Unstriping takes it from there, saving a transfer.
        """
        return self.unstripe(x, token_axis=1, shift=1) if self.is_striped else _send_to_next(x, self.axis)

    def inputs_at(self, step: Array | int, shard: KVShard) -> KernelInputs:
        """The kernel's inputs at a step of the ring, with spans that count the keys of `shard` alone."""
        owner = (lax.axis_index(self.axis) - step) % self.devices
        first_key = owner if self.is_striped else owner * self.shard_length
        stride = self.devices if self.is_striped else 1

        def keys_before(bound: Array) -> Array:
            """How many of the shard's keys lie before `bound`: ceil((bound - first_key) / stride)."""
            return jnp.clip(-((first_key - bound) // stride), 0, self.shard_length)

        inputs = self.with_striped_queries
        return dataclasses.replace(
            inputs, start=keys_before(inputs.start), end=keys_before(inputs.end), **shard._asdict()
        )
