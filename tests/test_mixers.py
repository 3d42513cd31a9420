"""The seams of a model: token mixers, position encodings and RoPE scalings, with the manual's examples."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from examples import FILES
from flax import nnx
from small_models import randomised, small

import attnlab
from attnlab import Aux, Causal, InputError, Rope, Traits, testing
from attnlab.attention.cache.layers import CacheSpec
from attnlab.evaluation.rope_scaling import stretched
from attnlab.models import cached
from attnlab.models.build import abstract_model
from attnlab.models.weights import by_path, weights_of

TOKENS = np.random.default_rng(0).integers(20, size=(2, 12))
IDS = np.array([[1] * 5 + [2] * 4 + [0] * 3, [1] * 12])


def example(name):
    names = {"__name__": __name__}
    exec(FILES[f"{name}.py"], names)
    return types.SimpleNamespace(**names)


Recurrent = example("recurrent").Recurrent
LearnedDistances = example("distances").LearnedDistances
Ntk = example("ntk").Ntk


def traced_output(config):
    return nnx.eval_shape(lambda model: model.read(TOKENS, IDS), abstract_model(config))


def test_the_recurrent_example_equals_its_formula_and_its_means_leave_out_padding():
    model = randomised(small(attention=Recurrent, layers=1, norm_first=False))  # its input is then the embeddings
    output = jax.jit(lambda model: model.read(TOKENS, IDS))(model)
    linear = model.stack.blocks[0].attention.gate_and_value
    x = np.asarray(model.vocabulary.embedding[...], np.float64)[TOKENS]
    gate, value = np.split(x @ np.asarray(linear.kernel[...]) + np.asarray(linear.bias[...]), 2, axis=-1)
    decay = 1 / (1 + np.exp(-gate))
    h = (1 - decay) * value
    for t in range(1, 12):
        h[:, t] += (IDS[:, t] == IDS[:, t - 1])[:, None] * decay[:, t] * h[:, t - 1]
    assert not output.stats
    assert output.metrics == {"layer_0/state_size": pytest.approx(np.abs(h[IDS > 0]).mean(), rel=1e-5)}
    assert output.losses == {"layer_0/l2": pytest.approx(1e-3 * (h[IDS > 0] ** 2).mean(), rel=1e-5)}


def test_a_hybrid_of_the_examples_passes_the_checks():
    settings = {"positions": LearnedDistances, "backend": "reference", "width": 16}
    testing.check_attention((Recurrent, Causal()), length=16, **settings)


def test_a_recurrent_step_is_the_same_program_however_long_the_text():
    model = abstract_model(small(attention=Recurrent, dtype="bfloat16"))

    def step(capacity, model):
        cache = cached.new_cache(model, CacheSpec(jnp.zeros((1, 1), int), capacity))
        return cached.extend(model, cache, TOKENS[:1, :1])

    short, long = (str(jax.make_jaxpr(functools.partial(step, n))(model)) for n in (32, 2**20))
    assert cached.has_cache(model) and short == long


class TwoBranches(attnlab.Attention):
    def mix(self, q, k, v, context):
        near, near_stats = self.attend(q, k, v, attnlab.Window(2), context)
        far, far_stats = attnlab.attend(q[:, :, :1], k[:, :, :1], v[:, :, :1], Causal(), return_stats=True)
        return near + far, Aux({"near": near_stats, "far": far_stats})


def test_statistics_keep_their_own_layers_names():
    config = small(attention=(Recurrent, TwoBranches, Causal()), layers=3)
    heads = {name: stats.entropy.shape[1] for name, stats in traced_output(config).stats.items()}
    assert list(heads.items()) == [("layer_1/far", 1), ("layer_1/near", 2), ("layer_2", 2)]
    assert isinstance(abstract_model(config).site("layer_1/far").mixer, TwoBranches)


def returning(result):
    class Faulty(attnlab.Mixer):
        def __call__(self, x, context):
            return result(x)

    return Faulty


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: x, "must return a pair"),
        (lambda x: (x[:, :1], None), "shape of its input"),
        (lambda x: (x, {"gate": x}), "attnlab.Aux"),
        (lambda x: (x, Aux(losses=x.sum())), "must be dicts"),
        (lambda x: (x, Aux(metrics={"gate": x})), "'gate' the shape"),
    ],
)
def test_a_mixer_that_breaks_the_interface_is_named(result, message):
    with pytest.raises(InputError, match=message):
        traced_output(small(attention=returning(result), layers=1))


class Inherits(Recurrent):
    pass


class Grows(Recurrent):
    def extend(self, x, context, state):
        return x, jnp.concatenate([state, x], axis=1)


class Convolved(attnlab.PositionEncoding):
    def embed(self, x, positions):
        return x + jnp.roll(x, 1, axis=1) * (positions > 0)[..., None]


def test_only_a_class_that_says_so_is_decoded_from_a_state():
    assert not cached.has_cache(abstract_model(small(attention=Inherits)))
    assert not cached.has_cache(abstract_model(small(positions=Convolved)))
    with pytest.raises(AssertionError, match="must keep the shapes of its state"):
        testing.check_cache(abstract_model(small(attention=Grows, layers=1)), 8)


class OwnDistances(LearnedDistances):
    shared = False


def test_an_encoding_has_its_weights_once_or_in_each_layer():
    def tables(positions):
        return [
            path[:-1] for path in by_path(weights_of(abstract_model(small(positions=positions)))) if "table" in path
        ]

    assert tables(LearnedDistances) == [("add_positions",)]
    assert tables((Rope(), OwnDistances)) == [("stack", "blocks", 1, "attention", "position_encoding")]


class OwnBias(attnlab.Attention):
    def mix(self, q, k, v, context):
        return self.attend(q, k, v, Causal(), context, bias=jnp.zeros(()))


class OneWay(Recurrent):
    @classmethod
    def traits(cls, config):
        return Traits(causal=True, has_distances=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention": OneWay, "shape": "encoder"}, "OneWay hides the text on the right"),
        ({"attention": OneWay, "positions": attnlab.Alibi()}, "ALiBi needs distances"),
        ({"positions": Recurrent}, "no subclass of attnlab.PositionEncoding"),
        ({"attention": LearnedDistances}, "belongs in Model.positions"),
        ({"positions": (LearnedDistances, Rope())}, "cannot differ by layer"),
        ({"attention": OwnBias, "positions": LearnedDistances}, "gives attend the option bias"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        traced_output(small(**settings))


def test_a_users_scaling_sets_the_frequencies_and_is_stretched_as_ours_are():
    raised_base = Rope(base=10_000 * 4 ** (16 / 14))  # the usual statement of NTK-aware scaling
    np.testing.assert_allclose(Rope(scaling=Ntk(4)).frequencies(16), raised_base.frequencies(16))
    config = stretched(small(), f"{__name__}.Ntk", trained_length=24, length=96)
    assert config.positions == (Rope(scaling=Ntk(4)),)
    with pytest.raises(InputError, match=f"Give --rope-scaling={__name__}.Ntk"):
        stretched(config, "yarn", 24, 96)
    with pytest.raises(InputError, match="no RoPE scaling"):
        stretched(dataclasses.replace(config, positions=Rope()), "os.system", 24, 96)
