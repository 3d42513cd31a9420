"""The optimiser: an optax algorithm, its learning-rate schedule, gradient clipping and weight decay."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Float

from attnlab.checking import check_types, kept_by_run
from attnlab.errors import InputError, cause_of, require_at_least, suggest
from attnlab.models.weights import Weights, nested
from attnlab.plugins import Plugin

_ADAMW = "adamw"
_ELEMENTWISE = (_ADAMW, "adam", "lion", "nadamw", "sgd")
_DEFAULT_BETAS = (0.9, 0.95)

Option = bool | int | float | str | tuple[float, ...] | None  # what model.json can record


class Algorithm(Plugin):
    """A rule that turns gradients into updates. Subclass it, and set `Optimizer.algorithm` to an instance."""

    # Set this if each element's update depends on that element alone, whatever the shape of the array that holds it.
    elementwise: ClassVar[bool] = False

    def build(self, settings: "Optimizer", schedule: optax.Schedule, decay_mask: Weights) -> Any:
        """Returns an `optax.GradientTransformation`.

        Args:
            settings: the run's `Optimizer`, from which to take `weight_decay`, for example.
            schedule: the learning rate at each step.
            decay_mask: a boolean for each trained weight, which says whether weight decay applies to it.
        """
        raise InputError(f"{type(self).__name__} must define build(settings, schedule, decay_mask).")


class Schedule(Plugin):
    """The learning rate at each step. Subclass it, and set `Optimizer.lr_schedule` to an instance."""

    def build(self, settings: "Optimizer", steps: int) -> optax.Schedule:
        """Returns a function of the step, counted from 0, for a run of `steps` steps."""
        raise InputError(f"{type(self).__name__} must define build(settings, steps).")


class Update(NamedTuple):
    params: Weights
    state: optax.OptState
    learning_rate: Float[Array, ""] | None  # None if the algorithm was not seen to read its schedule


@dataclasses.dataclass(frozen=True)
class Optimizer(Plugin):
    """By default AdamW, with a rate that rises linearly and then decays to `final_share` of its peak."""

    learning_rate: float = 3e-3
    warmup_steps: int = 50
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    final_share: float = 0.1
    weight_decay: float = 0.1  # of the weights that `weight_decay_mask` selects
    clip_norm: float | None = 1.0
    beta1: float = _DEFAULT_BETAS[0]
    beta2: float = _DEFAULT_BETAS[1]
    trains: Literal["auto", "params", "variables"] = kept_by_run("params")  # each nnx.Param, or every nnx.Variable
    algorithm: str | Algorithm = _ADAMW  # a string names a function of optax, such as "lion" or "muon"
    options: dict[str, Option] = dataclasses.field(default_factory=dict)  # further arguments for that function
    lr_schedule: Schedule | None = None  # None: the warm-up and decay that are set above

    def __post_init__(self) -> None:
        check_types(self)
        require_at_least(0, self, "learning_rate", "warmup_steps", "weight_decay")
        require_at_least(1e-30, self, "clip_norm")
        for name, limit in (("beta1", 1), ("beta2", 1), ("learning_rate", float("inf"))):
            if not 0 <= getattr(self, name) < limit:
                raise InputError(f"Optimizer.{name} must be at least 0 and below {limit}, not {getattr(self, name)}.")
        if not 0 <= self.final_share <= 1:
            raise InputError(f"Optimizer.final_share must be from 0 to 1, not {self.final_share}.")
        if self.options and not isinstance(self.algorithm, str):
            raise InputError("Optimizer.options is for a function of optax. Give your own algorithm its own settings.")
        if isinstance(self.algorithm, str) and (self.algorithm != _ADAMW or self.options):
            _require_usable(self)

    @property
    def is_elementwise(self) -> bool:
        """Whether stacking several weights into one array is known to leave their updates unchanged."""
        return self.algorithm in _ELEMENTWISE if isinstance(self.algorithm, str) else self.algorithm.elementwise

    def schedule(self, steps: int) -> optax.Schedule:
        """The learning rate at each step of a run of that length."""
        if self.lr_schedule is None:
            return self._warmup_then_decay(steps)
        schedule = self.lr_schedule.build(self, steps)
        if not callable(schedule):
            name = type(self.lr_schedule).__name__
            raise InputError(f"{name}.build must return a function of the step, not {schedule!r}.")
        return schedule

    def build(self, schedule: optax.Schedule, decay_mask: Weights) -> optax.GradientTransformationExtraArgs:
        """Gradient clipping, followed by the algorithm."""
        if isinstance(self.algorithm, str):
            algorithm = _from_optax(self, self.algorithm, schedule, decay_mask)
        else:
            algorithm = self.algorithm.build(self, schedule, decay_mask)
        if not isinstance(algorithm, optax.GradientTransformation):
            raise InputError(
                f"Optimizer.algorithm must give an optax.GradientTransformation, not a {type(algorithm).__name__}."
            )
        return optax.chain(optax.clip_by_global_norm(self.clip_norm or float("inf")), algorithm)

    def _warmup_then_decay(self, steps: int) -> optax.Schedule:
        peak = self.learning_rate
        warmup = optax.linear_schedule(peak / (self.warmup_steps + 1), peak, max(self.warmup_steps, 1))
        decay_steps = max(steps - 1 - self.warmup_steps, 1)
        decays = {
            "cosine": optax.cosine_decay_schedule(peak, decay_steps, self.final_share),
            "linear": optax.linear_schedule(peak, peak * self.final_share, decay_steps),
            "constant": optax.constant_schedule(peak),
        }
        return optax.join_schedules([warmup, decays[self.decay]], [self.warmup_steps])


def apply_gradients(
    optimizer: Optimizer,
    steps: int,
    decay_mask: Weights,
    gradients: Weights,
    state: optax.OptState,
    params: Weights,
    **extra_args: Any,
) -> Update:
    """One update, in a run of `steps` steps. optax hands `extra_args` to the transformations that ask for them.

    The learning rate is the one that the algorithm reads from its schedule. It cannot be computed from the step, as an
    algorithm may count steps in its own way or ignore the schedule.
    """
    schedule = optimizer.schedule(steps)
    rates_read = []
    this_trace = get_opaque_trace_state()

    def observed_schedule(count: Any) -> Any:
        rate = schedule(count)
        if get_opaque_trace_state() == this_trace:  # a value inside `lax.cond` or `jit` may not leave it
            rates_read.append(rate)
        return rate

    transformation = optimizer.build(observed_schedule, decay_mask)
    rates_read.clear()  # A rate that was read while building is a constant, and says nothing about this step.
    updates, state = transformation.update(gradients, state, params, **extra_args)
    updated: Any = optax.apply_updates(params, updates)
    return Update(updated, state, jnp.asarray(rates_read[0]) if rates_read else None)


def weight_decay_mask(model: nnx.Module) -> Weights:
    """Whether each weight is decayed: as `nnx.Param(x, weight_decay=...)` says, or else if it has several axes."""
    mask: dict[Any, bool] = {}
    for path, weight in nnx.to_flat_state(nnx.state(model)):
        metadata = weight.get_metadata() if isinstance(weight, nnx.Variable) else {}
        mask[path] = bool(metadata.get("weight_decay", weight.ndim > 1))
    return nested(mask)


def _require_usable(settings: Optimizer) -> None:
    """Traces one update of a small matrix, since some of optax's functions take no schedule or need other inputs."""

    def update(params: Weights) -> None:
        transformation = settings.build(optax.constant_schedule(1.0), {"matrix": True})
        state = transformation.init(params)
        transformation.update(params, state, params, value=jnp.ones(()), grad=params, value_fn=optax.tree.sum)

    try:
        jax.eval_shape(update, {"matrix": jax.ShapeDtypeStruct((4, 4), jnp.float32)})
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Optimizer.algorithm: optax's {settings.algorithm} fails with these settings: {cause_of(error)}. "
            "Check Optimizer.options, or build it in a subclass of attnlab.Algorithm."
        ) from error


def _from_optax(settings: Optimizer, name: str, schedule: optax.Schedule, decay_mask: Weights) -> Any:
    """Calls optax's function of that name. A setting that the function cannot take is refused, and not dropped."""
    functions = _optax_optimizers()
    if name not in functions:
        raise InputError(f"Optimizer.algorithm: optax has no optimiser {name}. {suggest(name, functions)}")
    parameters = inspect.signature(functions[name]).parameters
    arguments: dict[str, Any] = {"learning_rate": schedule}

    if name == _ADAMW:
        arguments |= {"b1": settings.beta1, "b2": settings.beta2}
    elif (settings.beta1, settings.beta2) != _DEFAULT_BETAS:
        raise InputError(f"Optimizer.beta1 and Optimizer.beta2 are AdamW's. Give those of {name} in Optimizer.options.")

    mask_name = next((each for each in ("weight_decay_mask", "mask") if each in parameters), None)
    if mask_name:
        arguments[mask_name] = decay_mask
    if mask_name and "weight_decay" in parameters:
        arguments["weight_decay"] = settings.weight_decay
    elif settings.weight_decay:
        raise InputError(
            f"Optimizer.algorithm: optax's {name} takes no weight_decay with a mask. Set Optimizer.weight_decay = 0."
        )

    open_parameters = parameters.keys() - arguments.keys()
    for option in sorted(settings.options.keys() - open_parameters):
        raise InputError(
            f"Optimizer.options cannot give {option} to optax's {name}. {suggest(option, open_parameters)}"
        )
    return functions[name](**arguments, **settings.options)


@functools.cache
def _optax_optimizers() -> dict[str, Callable[..., Any]]:
    """The optimisers of optax and optax.contrib. One of the latter may be named with or without "contrib."."""
    members = vars(optax.contrib) | vars(optax)
    members |= {f"contrib.{name}": member for name, member in vars(optax.contrib).items()}
    return {name: member for name, member in members.items() if not name.startswith("_") and _is_optimizer(member)}


def _is_optimizer(member: Any) -> bool:
    """A function named scale_by_... may take a learning rate too, but it is only one stage of an optimiser."""
    if not inspect.isfunction(member) or member.__name__.startswith("scale_by_"):
        return False
    return "learning_rate" in inspect.signature(member).parameters
