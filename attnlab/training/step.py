"""One training step, as a pure function."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnlab.data.batches import Batch
from attnlab.evaluation.heads import HeadSums
from attnlab.models.build import abstract_model, build_model
from attnlab.models.stacking import LayerStacking
from attnlab.models.weights import WeightPath, Weights, by_path, constant_paths, joined, nested, weights_of, without
from attnlab.training.experiment import Experiment
from attnlab.training.loss import CROSS_ENTROPY, BatchSums, ByTag, has_extra_losses, microbatch_loss, reciprocal
from attnlab.training.optimizers import apply_gradients, weight_decay_mask


class State(NamedTuple):
    """What a step reads and updates. In a deep model it holds the layers stacked, and a checkpoint holds them apart."""

    weights: Weights  # those that a checkpoint holds: all but a frozen base
    optimizer: optax.OptState
    frozen: Weights

    @property
    def all_weights(self) -> Weights:
        return joined(self.frozen, self.weights)


class Metrics(NamedTuple):
    scalars: ByTag
    heads: dict[str, HeadSums]
    pairs: dict[str, Float[Array, ""]]  # for each layer, the (query, key) pairs that its heads scored


@dataclasses.dataclass(frozen=True)
class StepSpec:
    """The static arguments of a step."""

    experiment: Experiment
    stacking: LayerStacking
    constants: set[WeightPath]  # the variables that are saved but not trained
    is_decayed: dict[WeightPath, bool]

    @classmethod
    def of(cls, experiment: Experiment, base: Weights | None = None) -> "StepSpec":
        """`base` holds the shapes of the weights that training starts from."""
        model = abstract_model(experiment.model)
        # An optimiser that works on whole matrices, as Muon does, would compute something else on stacked ones.
        stacking = LayerStacking.of(model, experiment.model.scans_layers and experiment.optimizer.is_elementwise)
        if experiment.freezes_base and not stacking.can_stack(base or {}):
            stacking = LayerStacking.of(model, enabled=False)
        constants = set() if experiment.optimizer.trains == "variables" else constant_paths(model)
        return cls(experiment, stacking, constants, by_path(weight_decay_mask(model)))

    def trained(self, weights: Weights) -> Weights:
        return without(weights, self.constants)

    def decay_mask(self, params: Weights) -> Weights:
        """A tree of booleans with the structure of `params`."""
        return nested({path: self.is_decayed[path] for path in by_path(params)})


def initial_state(spec: StepSpec, seed: Int[Array, ""], base: Weights) -> State:
    """The state at step 0, with its layers not yet stacked.

    The weights that `base` lacks are drawn at random. If the base is frozen, only those are trained.
    """
    experiment = spec.experiment
    random_weights = weights_of(build_model(experiment.model, jax.random.key(seed)))
    frozen = base if experiment.freezes_base else {}
    weights = without(joined(random_weights, base), by_path(frozen))
    params = spec.trained(weights)
    schedule = experiment.optimizer.schedule(experiment.training.steps)
    transformation = experiment.optimizer.build(schedule, spec.decay_mask(params))
    return State(weights, transformation.init(params), frozen)


def train_step(
    spec: StepSpec, state: State, batch: Batch, seed: Int[Array, ""], step: Int[Array, ""]
) -> tuple[State, Metrics]:
    """Takes the gradient of the training loss on a batch, and updates the weights. `step` counts from 0."""
    experiment = spec.experiment
    dropout_key = jax.random.fold_in(jax.random.key(~seed), step)  # `seed` itself made the initial weights
    loss, gradients, sums = loss_and_gradients(spec, state, batch, dropout_key, step)

    @jax.custom_gradient
    def loss_at(other_params: Weights) -> tuple[Array, Any]:
        """For an optimiser that tries other weights on the same batch, as a line search does."""
        moved = state._replace(weights=joined(state.weights, other_params))
        value, grad, _ = loss_and_gradients(spec, moved, batch, dropout_key, step)
        return value, lambda d_value: (optax.tree.scale(d_value, grad),)

    params = spec.trained(state.weights)
    update = apply_gradients(
        experiment.optimizer,
        experiment.training.steps,
        spec.decay_mask(params),
        gradients,
        state.optimizer,
        params,
        value=loss,
        grad=gradients,
        value_fn=loss_at,
    )

    scalars = sums.means()
    if has_extra_losses(sums):
        scalars["train/total_loss"] = loss
    if update.learning_rate is not None:
        scalars["train/learning_rate"] = update.learning_rate
    scalars["train/gradient_norm"] = optax.tree.norm(gradients)
    scalars["train/weight_norm"] = optax.tree.norm(update.params)
    new_state = State(joined(state.weights, update.params), update.state, state.frozen)
    return new_state, Metrics(scalars, sums.heads, sums.pairs)


def loss_and_gradients(
    spec: StepSpec, state: State, batch: Batch, key: PRNGKeyArray, step: Int[Array, ""]
) -> tuple[Float[Array, ""], Weights, BatchSums]:
    """The whole batch's training loss and its gradient, however its targets fall among the microbatches."""
    training = spec.experiment.training
    params = spec.trained(state.weights)

    def loss_fn(params: Weights, batch: Batch, key: PRNGKeyArray, counts: ByTag | None) -> tuple[Array, BatchSums]:
        model = nnx.merge(spec.stacking.graphdef, joined(state.all_weights, params))
        return microbatch_loss(model, training.loss_terms, batch, key, step, counts)

    if training.accumulation == 1:
        (loss, sums), gradients = jax.value_and_grad(loss_fn, has_aux=True)(params, batch, key, None)
    else:
        loss, gradients, sums = _accumulate(loss_fn, params, batch, key, training.accumulation)
    per_target = reciprocal(sums.counts[CROSS_ENTROPY])
    return loss * per_target, optax.tree.scale(per_target, gradients), sums


def _accumulate(
    loss_fn: Any, params: Weights, batch: Batch, key: PRNGKeyArray, count: int
) -> tuple[Float[Array, ""], Weights, BatchSums]:
    """Sums the loss and its gradient over `count` microbatches."""
    # A microbatch takes every count-th row, so that each device keeps its own rows.
    microbatches = jax.tree.map(lambda x: x.reshape(-1, count, x.shape[1]).swapaxes(0, 1), batch)
    inputs = microbatches, jax.random.split(key, count)

    def sums_of(microbatch_and_key: tuple[Batch, PRNGKeyArray]) -> BatchSums:
        _, sums = loss_fn(params, *microbatch_and_key, None)
        return sums

    shapes = jax.eval_shape(sums_of, jax.tree.map(lambda x: x[0], inputs))
    batch_counts = None
    if has_extra_losses(shapes):
        # An extra loss is divided by the whole batch's count, which must be known in advance. The compiler removes
        # from this pass all that the counts do not depend on, which is usually the whole model.
        counts = lax.map(lambda microbatch_and_key: sums_of(microbatch_and_key).counts, inputs)
        batch_counts = jax.tree.map(lambda x: x.sum(), counts)

    def add_microbatch(carry: tuple[Array, Weights, BatchSums], inputs: tuple[Batch, PRNGKeyArray]) -> tuple[Any, None]:
        loss, gradients, sums = carry
        (own_loss, own_sums), own_gradients = jax.value_and_grad(loss_fn, has_aux=True)(params, *inputs, batch_counts)
        return (loss + own_loss, optax.tree.add(gradients, own_gradients), sums.combine(own_sums)), None

    zeros = jnp.zeros(()), optax.tree.zeros_like(params), shapes.empty_like()
    totals, _ = lax.scan(add_microbatch, zeros, inputs)
    return totals
