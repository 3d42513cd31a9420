"""The training loss with its extra terms, the optimisers, and what a step reports."""

import dataclasses
import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from runs import events, metrics

import attnlab
from attnlab.data.batches import Batch
from attnlab.models.build import abstract_model
from attnlab.models.weights import by_path
from attnlab.training.optimizers import apply_gradients, weight_decay_mask
from attnlab.training.step import State, StepSpec, initial_state, loss_and_gradients


class Penalised(attnlab.Attention):
    """It has a loss and a metric, and a matrix that is not decayed."""

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.table = nnx.Param(jnp.ones((2, 2)), weight_decay=False)
        self.gain = nnx.Param(jnp.ones(2), weight_decay=True)

    def __call__(self, x, context):
        y, stats = super().__call__(x, context)
        return y, attnlab.Aux(stats, metrics={"first": x[..., 0]}, losses={"size": (y**2).mean(axis=-1)})


class Confidence(attnlab.LossTerm):
    """It reads the log-sum-exp, and its count is not the number of targets."""

    def __call__(self, inputs):
        is_odd = inputs.targets % 2 == 1
        return jnp.sin(inputs.lse * inputs.step).sum(where=is_odd), is_odd.sum()


TERMS = attnlab.ZLoss(weight=0.3), attnlab.EntropyLoss(weight=-0.7, target=1.0), Confidence(weight=2.0)
MODEL = attnlab.Model(attention=Penalised, layers=1, width=16, heads=2, vocab_size=9)


@pytest.mark.parametrize("accumulation", [pytest.param(1, marks=pytest.mark.thorough), 2])
def test_the_loss_and_its_gradient_are_those_of_the_plain_formula(accumulation, monkeypatch):
    """The rows differ in their padding, their scored targets and their odd targets."""
    monkeypatch.setattr("attnlab.evaluation.losses.CHUNK_LOGITS", 9 * 5)
    rng = np.random.default_rng(0)
    tokens, targets = rng.integers(0, 9, (2, 2, 12))
    segment_ids = (np.arange(12) < np.array([[12], [7]])).astype(int)
    scored = np.arange(12) < np.array([[12], [2]])
    training = attnlab.Training(batch_size=2, accumulation=accumulation, loss_terms=TERMS)
    spec = StepSpec.of(attnlab.Experiment(MODEL, training=training))
    shapes = jax.eval_shape(functools.partial(initial_state, spec), 0, {}).weights
    weights = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), shapes)

    def plain(weights):
        model = nnx.merge(nnx.graphdef(abstract_model(dataclasses.replace(MODEL, backend="reference"))), weights)
        output = model.read(tokens, segment_ids)
        logits = output.hidden @ model.vocabulary.output_table.T
        lse = jax.nn.logsumexp(logits, axis=-1)
        stats = output.stats["layer_0"]
        means = {
            "train/loss": optax.softmax_cross_entropy_with_integer_labels(logits, targets)[scored].mean(),
            "loss_terms/ZLoss": (lse[scored] ** 2).mean(),
            "loss_terms/EntropyLoss": ((stats.entropy.swapaxes(1, 2)[scored] - 1) ** 2).mean(),
            "loss_terms/Confidence": jnp.sin(3 * lse[targets % 2 == 1]).mean(),
            "layer_losses/layer_0/size": output.losses["layer_0/size"],
            "layer_metrics/layer_0/first": output.metrics["layer_0/first"],
        }
        loss = jnp.array([1, 0.3, -0.7, 2, 1, 0]) @ jnp.stack(list(means.values()))
        return loss, (means, jax.tree.map(lambda x: x.swapaxes(1, 2)[scored].max(axis=0), stats.max_logit))

    @jax.jit
    def ours(weights):
        batch = Batch(tokens, segment_ids, targets, scored)
        loss, gradients, sums = loss_and_gradients(spec, State(weights, (), {}), batch, jax.random.key(0), 3)
        return (loss, (sums.means(), sums.heads["layer_0"].max_logit)), gradients

    expected = jax.jit(jax.value_and_grad(plain, has_aux=True))(weights)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5), ours(weights), expected)


def test_a_default_weight_that_would_be_ignored_is_refused():
    class Light(attnlab.ZLoss):
        weight = 0.5

    with pytest.raises(attnlab.InputError, match="must be a dataclass"):
        Light()


def test_a_weight_opts_in_or_out_of_weight_decay():
    mask = by_path(weight_decay_mask(abstract_model(MODEL)))
    assert {path[-1] for path, is_decayed in mask.items() if is_decayed} == {"embedding", "kernel", "gain"}


@dataclasses.dataclass(frozen=True)
class Given(attnlab.Algorithm):
    make: object

    def build(self, settings, schedule, decay_mask):
        return self.make(schedule)


@pytest.mark.parametrize(
    ("algorithm", "expected", "rate"),
    [
        ("lion", [1 - 0.5 * 1.1, 1 - 0.5], 0.5),
        (Given(lambda schedule: optax.sgd(schedule(0) / 2)), [0.75, 0.5], None),
        (Given(lambda _: optax.polyak_sgd()), [1 - 3 / 5, 1 - 6 / 5], None),
    ],
)
def test_an_algorithm_gets_its_mask_and_the_loss_and_only_a_rate_that_it_reads_is_logged(algorithm, expected, rate):
    optimizer = attnlab.Optimizer(0.5, warmup_steps=0, clip_norm=None, algorithm=algorithm)
    mask = {"a": True, "b": False}

    @jax.jit
    def update(params, gradients):
        state = optimizer.build(optimizer.schedule(9), mask).init(params)
        return apply_gradients(optimizer, 9, mask, gradients, state, params, value=3.0)

    result = update({"a": 1.0, "b": 1.0}, {"a": 1.0, "b": 2.0})
    np.testing.assert_allclose([result.params["a"], result.params["b"]], expected, 1e-6)
    assert result.learning_rate == rate and optimizer.is_elementwise == (algorithm == "lion")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"algorithm": "moun"}, "Did you mean muon"),
        ({"algorithm": "sgd"}, "Optimizer.weight_decay = 0"),
        ({"algorithm": "lion", "beta2": 0.99}, "in Optimizer.options"),
        ({"algorithm": "sm3", "weight_decay": 0}, "sm3 fails with these settings"),
        ({"options": {"epsilon": 1e-6}}, "Did you mean eps"),
        ({"algorithm": Given(None), "options": {"b1": 0.5}}, "for a function of optax"),
    ],
)
def test_a_setting_that_an_algorithm_would_ignore_is_refused(settings, cause):
    with pytest.raises(attnlab.InputError, match=cause):
        attnlab.Optimizer(**settings)


class Pointwise(attnlab.Mixer):
    def __init__(self, config, *, rngs):
        self.gain = nnx.Param(jnp.ones(config.width))

    def __call__(self, x, context):
        return x * self.gain[...], attnlab.Aux(metrics={"gain": self.gain[...].mean()})


def test_a_model_without_attention_logs_none_and_a_callback_that_raises_loses_nothing(tmp_path, caplog):
    calls = []

    class Failing(attnlab.Callback):
        def on_step(self, step, scalars):
            scalars.clear()
            raise OSError("the logger is down")

        def on_end(self, step, error):
            calls.append((step, error))

    callbacks = Failing(), lambda step, scalars: calls.append(scalars)
    experiment = attnlab.Experiment(
        attnlab.Model(attention=Pointwise, layers=1, width=16, heads=2),
        objective=attnlab.Objective(16, task=attnlab.Copy(4)),
        optimizer=attnlab.Optimizer(algorithm=Plain()),
        training=attnlab.Training(
            steps=2, batch_size=2, log_every=1, validation_tokens=32, mesh={"data": 1}, callbacks=callbacks
        ),
    )
    logging.getLogger("attnlab").addHandler(caplog.handler)
    try:
        attnlab.train(experiment, tmp_path)
    finally:
        logging.getLogger("attnlab").removeHandler(caplog.handler)
    first, last, end = calls
    assert "the logger is down" in caplog.text and end == (2, None)
    assert last.keys() == set(events(tmp_path).Tags()["tensors"]) and "validation/loss" in last.keys() - first.keys()
    assert not any(
        word in key for word in ("entropy", "logit", "learning_rate") for key in [*last, *metrics(tmp_path)[1]]
    )
    assert first["layer_metrics/layer_0/gain"] == metrics(tmp_path)[0]["layer_metrics/layer_0/gain"] == 1


class Plain(attnlab.Algorithm):
    """Its state has no arrays, and it ignores the schedule."""

    def build(self, settings, schedule, decay_mask):
        return optax.sgd(0.1)


class ThreeHeads(attnlab.Mixer):
    """It has no weights and no map. Like cuDNN, it gives no largest logit in a training step."""

    def __init__(self, config, *, rngs):
        pass

    def __call__(self, x, context):
        q = jnp.stack([x[..., :8]] * 3, axis=2)
        out, stats = attnlab.attend(q, q, q, attnlab.Causal(), return_stats=True)
        y = jnp.concatenate([out.mean(axis=2)] * 2, axis=-1)
        return y, stats if context.per_query_entropy else stats._replace(max_logit=None)


@pytest.mark.thorough
def test_layers_that_differ_in_their_heads_are_each_logged_and_counted(tmp_path):
    logged = []
    training = attnlab.Training(steps=2, batch_size=2, log_every=1, validation_tokens=32, mesh={"data": 1})
    experiment = attnlab.Experiment(
        attnlab.Model(attention=(attnlab.Causal(), Pointwise, ThreeHeads), layers=3, width=16, heads=2),
        objective=attnlab.Objective(16, task=attnlab.Copy(4)),
        training=dataclasses.replace(training, callbacks=[lambda _, scalars: logged.append(scalars)]),
    )
    attnlab.train(experiment, tmp_path)
    first, last = logged
    assert "attention_entropy/bits/layer_2/head_2" in first and "attention_entropy/bits/layer_0/head_2" not in first
    assert not any(tag.startswith("attention") and "layer_1" in tag for tag in last)
    assert first["attention_max_logit/max"] == max(first[f"attention_max_logit/layer_0/head_{head}"] for head in (0, 1))
    assert "attention_max_logit/layer_2/head_2" in last.keys() - first.keys()
    weights = 4 * 16 * 16 + 3 * 3 * 16 * 64 + 257 * 16
    flops_a_token = last["train/model_tflops"] * 1e12 / last["train/tokens_per_second"]
    assert flops_a_token == pytest.approx(6 * weights + 12 * (2 + 3) * 8 * 17 / 2)
