"""The baseline training step of a JAX user: one jit, optax, and the full logits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from attnlab.models.positions import Rope
from attnlab.timing import median_seconds
from attnlab.training.compiling import memory_bytes
from benchmarks.peers.jobs import Case


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-5) * gain).astype(x.dtype)


def prepare(case: Case, attend: Callable) -> Callable[[], dict[str, Any]]:
    """Compiles a Llama-shaped model's step with that attention, and gives a function that times it."""
    width = case.heads * case.dim
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    matrices = [(width, 3 * width), (width, width), (width, 2 * case.hidden), (case.hidden, width)]

    def start() -> tuple[Any, jax.Array]:
        def draw(shape: tuple[int, int]) -> jax.Array:
            return 0.02 * jax.random.normal(jax.random.key(sum(shape)), shape)

        layers = [(jnp.ones(width), jnp.ones(width), *map(draw, matrices)) for _ in range(case.layers)]
        weights = draw((case.vocabulary, width)), layers, jnp.ones(width)
        tokens = jax.random.randint(jax.random.key(0), (case.batch, case.length + 1), 0, case.vocabulary)
        return (weights, optimizer.init(weights)), tokens

    def loss(weights: Any, tokens: jax.Array) -> jax.Array:
        table, layers, final_gain = optax.tree.cast(weights, case.dtype)
        x = table[tokens[:, :-1]]
        positions = jnp.arange(case.length)[None]
        for attention_gain, mlp_gain, to_qkv, to_output, to_hidden, from_hidden in layers:
            qkv = rms_norm(x, attention_gain) @ to_qkv
            q, k, v = jnp.unstack(qkv.reshape(case.batch, case.length, 3, case.heads, case.dim), axis=2)
            x += attend(Rope().rotate(q, positions), Rope().rotate(k, positions), v).reshape(x.shape) @ to_output
            gate, value = jnp.split(rms_norm(x, mlp_gain) @ to_hidden, 2, axis=-1)
            x += (jax.nn.silu(gate) * value) @ from_hidden
        logits = (rms_norm(x, final_gain) @ table.T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(state: Any, tokens: jax.Array) -> Any:
        weights, optimizer_state = state
        updates, optimizer_state = optimizer.update(jax.grad(loss)(weights, tokens), optimizer_state, weights)
        return optax.apply_updates(weights, updates), optimizer_state

    compiled_start = jax.jit(start).lower().compile()
    compiled_step = jax.jit(step, donate_argnums=0).lower(*jax.eval_shape(start)).compile()

    def measure() -> dict[str, Any]:
        state, tokens = compiled_start()

        def advance() -> Any:
            nonlocal state
            state = compiled_step(state, tokens)
            return state

        seconds = median_seconds(advance, jax.block_until_ready)
        return {"step_ms": seconds * 1e3, "peak_mb": memory_bytes(compiled_step) / 1e6}

    return measure
