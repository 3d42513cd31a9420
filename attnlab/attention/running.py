"""The one compiled function in which all of attention's matrix products lie."""

import math

import jax
from jaxtyping import Array, Float

from attnlab.attention import arguments, distributed, reference
from attnlab.attention.backends import REFERENCE, Backend
from attnlab.attention.backends.base import MAX_ELEMENTS
from attnlab.attention.devices import device_of
from attnlab.attention.distributed import Split
from attnlab.attention.doctor.kinds import CallKind
from attnlab.attention.inputs import AttentionInputs
from attnlab.attention.merged import Kernels
from attnlab.attention.stats import Stats
from attnlab.errors import InputError
from attnlab.sharding.placement import ways


@jax.jit(static_argnums=(1, 2))
def run_attention(
    inputs: AttentionInputs, backend: Backend, entropy: bool
) -> tuple[Float[Array, "batch queries heads value_dim"], Stats]:
    """Attention on a backend that can serve these inputs. Training's count of FLOPs finds this function by its name.

    Args:
        inputs: from `prepare`.
        backend: from `selection.choose`.
        entropy: whether to compute the entropy and the largest logit. If False, do not read those statistics.
    """
    arguments.check_value_widths(inputs.parts, inputs.v)
    if backend == REFERENCE:
        result = reference.attend(inputs)  # It is plain jnp, which XLA shards by itself.
    else:
        _check_size_on_one_device(inputs)
        kernels = Kernels(backend, CallKind.of(inputs), device_of(inputs.q))  # type: ignore[arg-type]
        result = distributed.attend_on_each_device(inputs, kernels, entropy)
    return result.out, Stats.of(result, inputs)


def _check_size_on_one_device(inputs: AttentionInputs) -> None:
    """Refuses arrays so large that a kernel's 32-bit offsets would wrap."""
    split = Split.of(inputs) or Split(jax.sharding.get_abstract_mesh())
    widest = max(inputs.q.shape[3], inputs.v.shape[3])
    for name, x, token_axes in (("queries", inputs.q, split.queries), ("keys", inputs.k, split.keys)):
        devices = math.prod(ways(split.mesh, axes) for axes in (split.batch, token_axes, split.heads))
        if math.prod(x.shape[:3]) * widest // devices > MAX_ELEMENTS:
            raise InputError(f"Attention with {name} {x.shape} puts over {MAX_ELEMENTS:,} elements on one device.")
