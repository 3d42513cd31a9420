"""Position encodings: the interface in `base.py`, and one file for each family."""

from attnlab.models.positions.absolute import Learned, Sinusoidal
from attnlab.models.positions.alibi import Alibi, AlibiScores
from attnlab.models.positions.base import NoPositions, PositionEncoding, Positions, PositionSpec
from attnlab.models.positions.rope import Rope
from attnlab.models.positions.rope_scalings import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling, yarn_gain

__all__ = [
    "Alibi",
    "AlibiScores",
    "Learned",
    "LinearScaling",
    "Llama3Scaling",
    "NoPositions",
    "PositionEncoding",
    "PositionSpec",
    "Positions",
    "Rope",
    "RopeScaling",
    "Sinusoidal",
    "YarnScaling",
    "yarn_gain",
]
