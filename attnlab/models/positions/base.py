"""The interface of a position encoding. Positions count from the start of each document."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.models.context import Context
from attnlab.plugins import Plugin

if TYPE_CHECKING:
    from attnlab.models.config import Model
    from attnlab.models.positions.rope_scalings import RopeScaling


class PositionEncoding(nnx.Module):
    """The base of a position encoding, which is built as `Encoding(config, rngs=rngs, **settings)`.

    It may act in three places. Each method does nothing until it is overridden.
    """

    # Set this if generation may give it only the new tokens. A subclass does not inherit it.
    cacheable: ClassVar[bool] = True
    # Set this for one set of weights in the whole model. Otherwise each attention layer has its own.
    shared: ClassVar[bool] = False
    # Set this if it has no value past `Model.max_length`, so that generation stops there.
    ends_at_max_length: ClassVar[bool] = False

    def __init__(self, config: Any = None, *, rngs: nnx.Rngs | None = None) -> None:
        """An encoding that has no weights and no settings needs no constructor of its own."""

    def embed(self, x: Float[Array, "batch length width"], positions: Int[Array, "#batch length"]) -> Array:
        """Acts on the token embeddings, before the first block."""
        return x

    def rotate(self, x: Float[Array, "batch length heads dim"], positions: Int[Array, "#batch length"]) -> Array:
        """Acts on the queries, and then on the keys, of each attention layer."""
        return x

    def attend_options(self, x: Float[Array, "batch queries width"], context: Context) -> dict[str, Any]:
        """Acts on the scores, through options of `attend` such as `score_mod` and `bias`. `x` is the layer's input."""
        return {}

    @classmethod
    def check(cls, config: "Model") -> None:
        """Raises InputError if it cannot serve this model."""

    @classmethod
    def acts_on_embeddings(cls) -> bool:
        return cls.embed is not PositionEncoding.embed

    @classmethod
    def acts_in_attention(cls) -> bool:
        return cls.rotate is not PositionEncoding.rotate or cls.attend_options is not PositionEncoding.attend_options

    @classmethod
    def serves_whole_model(cls) -> bool:
        """Whether one instance serves the embeddings and every layer."""
        return cls.shared or cls.acts_on_embeddings()


class PositionSpec(Plugin):
    """The base of a frozen description of an encoding, such as `Rope(base=500_000)`."""

    encoding: ClassVar[type[PositionEncoding]] = PositionEncoding  # it finds the description in `config.positions`

    def build(self, config: "Model", *, rngs: nnx.Rngs) -> PositionEncoding:
        return self.encoding(config, rngs=rngs)

    def rescaled(self, change: Callable[["RopeScaling | None"], "RopeScaling | None"]) -> Self:
        """This description with `change` applied to its RoPE scaling. One without RoPE never calls `change`."""
        return self


@dataclasses.dataclass(frozen=True)
class NoPositions(PositionSpec):
    """No encoding: order shows only through the causal mask."""


# What one layer's entry in `Model.positions` may be. The last two are an encoding's class, and one with settings bound.
Positions = PositionSpec | type | functools.partial


def encoding_class(description: Positions) -> Any:
    """The class that this description builds."""
    if isinstance(description, PositionSpec):
        return description.encoding
    return description.func if isinstance(description, functools.partial) else description


def build_encoding(config: "Model", rngs: nnx.Rngs) -> PositionEncoding:
    """`config` describes one layer, as `Model.layer` gives it."""
    description: Any = config.positions
    build = description.build if isinstance(description, PositionSpec) else description
    return build(config, rngs=rngs)
