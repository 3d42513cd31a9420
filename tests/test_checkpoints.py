"""A checkpoint holds the state of any optimiser, and gives it back bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from etils import epath

from attnlab.storage import checkpoints

OPTIMIZERS = {
    "sgd": optax.sgd(0.1),  # has no arrays
    "adafactor": optax.adafactor(0.1),
    "lion": optax.lion(0.1),
    "muon": optax.contrib.muon(0.1),  # has MaskedNodes
    "schedule_free": optax.contrib.schedule_free_adamw(0.1),
    "noisy_sgd": optax.noisy_sgd(0.1, key=0),  # has a PRNG key
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
    "injected": optax.inject_hyperparams(optax.adamw)(optax.constant_schedule(0.1)),
    "if_finite": optax.apply_if_finite(optax.sgd(0.1), 2),  # has a bool
}


def is_key(x):
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def bits(x):
    return np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes()


@pytest.mark.parametrize("on_devices", [True, False])
def test_any_optimisers_state_comes_back_as_it_was_saved(tmp_path, on_devices):
    weights = {"matrix": jnp.ones((8, 3)), "bias": jnp.ones(3, jnp.bfloat16), "empty": jnp.ones((0, 3))}
    states = {name: jax.eval_shape(optimizer.init, weights) for name, optimizer in OPTIMIZERS.items()}
    states["own"] = {"none": None, "complex": jax.ShapeDtypeStruct((8, 3), jnp.complex64)}
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    rng = np.random.default_rng(0)

    def random_like(x):
        sharding = jax.NamedSharding(mesh, jax.P("x") if x.shape == (8, 3) else jax.P())
        value = jax.random.key(5) if is_key(x) else rng.uniform(1, 99, x.shape).astype(x.dtype)
        return jax.device_put(value, sharding)

    # The state of plain SGD is an item of its own, so that one item has no arrays at all.
    saved = jax.tree.map(random_like, {"no_arrays": states.pop("sgd"), "others": states})
    with checkpoints.Saver(epath.Path(tmp_path), keep=1) as saver:
        saver.save(1, saved)
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if on_devices else None), saved
    )
    _, restored = checkpoints.restore(epath.Path(tmp_path), [1], like)

    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    for got, want in zip(jax.tree.leaves(restored), jax.tree.leaves(saved), strict=True):
        assert (got.shape, got.dtype, bits(got)) == (want.shape, want.dtype, bits(want))
        assert not on_devices or got.sharding.is_equivalent_to(want.sharding, want.ndim)
