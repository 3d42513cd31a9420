"""One training step, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnlab.data.batches import Batch
from attnlab.evaluation.heads import HeadSums, sum_heads
from attnlab.evaluation.losses import read_batch, total_loss
from attnlab.models.build import abstract_model, build_model
from attnlab.models.weights import Weights, by_path, constant_paths, joined, weights_of, without
from attnlab.training.experiment import Experiment
from attnlab.training.throughput import visible_pairs


class State(NamedTuple):
    weights: Weights  # those that a checkpoint holds: all but the base of adapters
    optimizer: optax.OptState
    frozen: Weights

    @property
    def all_weights(self) -> Weights:
        return joined(self.frozen, self.weights)


class Metrics(NamedTuple):
    loss: Float[Array, ""]
    learning_rate: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    weight_norm: Float[Array, ""]
    heads: dict[str, HeadSums]
    pairs: Float[Array, ""]  # the visible keys of every query, in every layer


class Stepper:
    def __init__(self, experiment: Experiment) -> None:
        self.config, self.passes = experiment.model, experiment.training.accumulation
        model = abstract_model(self.config)
        self.structure = nnx.graphdef(model)
        self.constants = set() if experiment.optimizer.trains == "variables" else constant_paths(model)
        self.optimizer = experiment.optimizer.build(experiment.training.steps)
        self.schedule = experiment.optimizer.schedule(experiment.training.steps)

    def initial_state(self, seed: Int[Array, ""], start: Weights) -> State:
        """What `start` lacks is drawn at random. With adapters, only that is trained."""
        frozen, fresh = start if self.config.lora else {}, weights_of(build_model(self.config, jax.random.key(seed)))
        weights = without(joined(fresh, start), by_path(frozen))
        return State(weights, self.optimizer.init(without(weights, self.constants)), frozen)

    def step(self, state: State, batch: Batch, seed: Int[Array, ""], index: Int[Array, ""]) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(~seed), index)  # not the key that made the weights
        loss, gradients, heads, pairs = self.gradients(state, batch, key)
        params = without(state.weights, self.constants)
        updates, moments = self.optimizer.update(gradients, state.optimizer, params)
        updated: Any = optax.apply_updates(params, updates)
        metrics = Metrics(
            loss=loss,
            learning_rate=jnp.asarray(self.schedule(index)),
            gradient_norm=optax.tree.norm(gradients),
            weight_norm=optax.tree.norm(updated),
            heads=heads,
            pairs=pairs,
        )
        return State(joined(state.weights, updated), moments, state.frozen), metrics

    def step_without_entropy(self, *arguments: Any) -> tuple[State, Metrics]:
        """As nothing reads the entropy, the compiler drops whatever only that needed."""
        state, metrics = self.step(*arguments)
        return state, metrics._replace(heads={})

    def gradients(self, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[Array, Any, dict[str, HeadSums], Array]:
        """Of the mean loss over the whole batch's targets, however they fall among the passes."""

        def summed_loss(weights: Any, batch: Batch, key: PRNGKeyArray) -> tuple[Array, tuple]:
            model = nnx.merge(self.structure, joined(state.all_weights, weights))
            output, targets, scored = read_batch(model, batch, key, per_query_entropy=False)
            loss = total_loss(output.hidden, model.vocabulary.output_table, targets, scored.astype(jnp.float32))
            pairs = visible_pairs(output.stats)
            return loss, (scored.sum(), sum_heads(self.config, output.stats, scored), pairs)

        weights = without(state.weights, self.constants)
        one_pass = jax.value_and_grad(summed_loss, has_aux=True)
        if self.passes == 1:
            sums = one_pass(weights, batch, key)
        else:
            # A pass takes every n-th row, so that each device keeps its own rows.
            passes = jax.tree.map(lambda x: x.reshape(-1, self.passes, x.shape[1]).swapaxes(0, 1), batch)
            shapes = jax.eval_shape(one_pass, weights, jax.tree.map(lambda x: x[0], passes), key)
            sums, _ = lax.scan(
                lambda sums, inputs: (optax.tree.add(sums, one_pass(weights, *inputs)), None),
                optax.tree.zeros_like(shapes),
                (passes, jax.random.split(key, self.passes)),
            )
        (loss, (count, heads, pairs)), gradients = sums
        share = 1 / jnp.maximum(count, 1)
        return loss * share, optax.tree.scale(share, gradients), heads, pairs
