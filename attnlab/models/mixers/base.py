"""The interface of a token mixer, which is the part of a block in which tokens interact."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from attnlab.attention.cache.layers import CacheSpec
from attnlab.attention.patterns import Pattern
from attnlab.attention.stats import Stats
from attnlab.models.context import Context
from attnlab.plugins import Plugin

if TYPE_CHECKING:
    from attnlab.models.config import Model
    from attnlab.models.transformer import Transformer


@dataclasses.dataclass(frozen=True)
class Traits:
    """What the rest of attnlab needs to know about a mixer before it is built."""

    # True: it hides later tokens, so an encoder refuses it. False: it reads them, so a decoder does. None: either.
    causal: bool | None = None
    unscored_prefix: int = 0  # this many of a document's first positions see their own target, and are not scored
    has_distances: bool = True  # its queries and keys lie on one axis, so that each pair is at some distance
    limits_documents: bool = False  # a row may hold at most `Model.max_documents` documents
    latents: int = 0  # the number of positions on which the inner layers work, if those are not all the tokens
    max_outputs: int | None = None  # only this many of a row's last positions have outputs

    @classmethod
    def combined(cls, parts: Sequence["Traits"]) -> "Traits":
        """The traits of a model that uses all of these mixers. `causal` is checked for each mixer alone."""
        return cls(
            unscored_prefix=max(part.unscored_prefix for part in parts),
            has_distances=all(part.has_distances for part in parts),
            limits_documents=any(part.limits_documents for part in parts),
            latents=max(part.latents for part in parts),
            max_outputs=min((part.max_outputs for part in parts if part.max_outputs), default=None),
        )


class Aux(NamedTuple):
    """What a mixer returns beside its output.

    A metric or a loss is a scalar, or a [batch, length] array that is averaged over the tokens that are not padding.
    """

    stats: Stats | Mapping[str, Stats] | None = None  # a mixer that attends several times names each result
    metrics: Mapping[str, Array] | None = None  # these are logged
    losses: Mapping[str, Array] | None = None  # these are logged, and added to the training loss


class Mixer(nnx.Module):
    """The base of a token mixer. The model builds one for each layer, as `Layer(config, rngs=rngs, **settings)`.

    Only `__call__` is required. With `init_state` and `extend` too, generation reads each token once.
    """

    def __init__(self, config: Any = None, *, rngs: nnx.Rngs | None = None) -> None:
        """A mixer that has no weights and no settings needs no constructor of its own."""

    def __call__(
        self, x: Float[Array, "batch length width"], context: Context
    ) -> tuple[Float[Array, "batch length width"], Stats | Aux | None]:
        raise NotImplementedError

    def init_state(self, spec: CacheSpec) -> Any:
        """The decoding state before any token has been read. It is any pytree of arrays."""
        raise NotImplementedError

    def extend(
        self, x: Float[Array, "batch new width"], context: Context, state: Any
    ) -> tuple[Float[Array, "batch new width"], Any]:
        """The output for the next tokens, and the state after them, which keeps its structure and its shapes."""
        raise NotImplementedError

    @classmethod
    def traits(cls, config: "Model") -> Traits:
        return Traits()

    def tie_weights(self, earlier: Sequence[nnx.Module]) -> None:
        """Called once with the earlier layers' mixers. To share a weight, take it over from one of them."""

    def memory_labels(self, count: int) -> list[str]:
        """What the viewer calls each row of a `Memory` that this mixer attends to."""
        return numbered_summaries(count)


class MixerSpec(Plugin):
    """The base of a frozen description that builds a mixer, such as `Linformer(rows=8)`.

    Unlike a bare layer class, it is checked as the config is read, and its traits may depend on its settings.
    """

    def build(self, config: "Model", *, rngs: nnx.Rngs) -> nnx.Module:
        """The mixer of one layer. `config` has that layer's own position encoding."""
        raise NotImplementedError

    def traits(self, config: "Model") -> Traits:
        return Traits()


class ModelSpec(Plugin):
    """The base of a frozen description that rearranges the whole model, as `Perceiver(latents)` does."""

    def build(self, config: "Model", *, rngs: nnx.Rngs) -> "Transformer":
        raise NotImplementedError

    def traits(self, config: "Model") -> Traits:
        """It raises InputError if it cannot serve this model."""
        return Traits()


# What one layer's entry in `Model.attention` may be. The last two are a layer class, and one with settings bound.
LayerMixer = Pattern | MixerSpec | type | functools.partial


def numbered_summaries(count: int) -> list[str]:
    return [f"summary {row}" for row in range(count)]


def is_cacheable(module: nnx.Module) -> bool:
    """Whether generation may give this mixer or position encoding only the new tokens.

    The class itself must say so, by defining `extend` or by setting `cacheable`. A subclass may let tokens interact in
    new ways, so it inherits neither claim.
    """
    own_attributes = vars(type(module))
    return bool(own_attributes.get("cacheable", "extend" in own_attributes))
