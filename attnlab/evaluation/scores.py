"""A model's loss and attention entropy on rows of data."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Float

from attnlab import sharding
from attnlab.data.batches import Batch, Rows, evaluation_batches
from attnlab.errors import InputError
from attnlab.evaluation.heads import head_means, sum_heads
from attnlab.evaluation.losses import read_batch, token_losses
from attnlab.models.context import Probe
from attnlab.progress import track


@dataclasses.dataclass(frozen=True)
class Scores:
    tokens: int
    loss: float  # nats a token
    bits_per_byte: float
    accuracy: float
    layers: list[str]
    heads: dict[str, list[Float[np.ndarray, "heads *bins"]]]  # for each measure, an array a layer

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("bits_per_byte", "perplexity", "loss", "accuracy", "tokens")}

    def as_json(self) -> dict[str, Any]:
        heads = {name: [layer.tolist() for layer in layers] for name, layers in self.heads.items()}
        return {**self.summary(), "layers": self.layers, **heads}


class Scorer:
    """Compiles once for each shape of batch."""

    def __init__(self, structure: nnx.GraphDef, mesh: Mesh, probe: Probe | None = None) -> None:
        def sum_batch(weights: Any, batch: Batch) -> dict[str, Any]:
            model = nnx.merge(structure, weights)
            output, targets, scored = read_batch(model, batch, probe=probe)
            losses, guesses = token_losses(output.hidden, model.vocabulary.output_table, targets)
            return {
                "tokens": scored.sum(),
                "loss": jnp.where(scored, losses, 0.0).sum(),
                "right": (scored & (guesses == targets)).sum(),
                "heads": sum_heads(model.config, output.stats, scored),
            }

        self._mesh, self._sum_batch = mesh, jax.jit(sum_batch)

    def __call__(self, weights: Any, rows: Rows, batch_size: int, limit: int | None = None, label: str = "") -> Scores:
        """Scores all rows, or `limit` of them spread evenly. A `label` asks for a progress bar."""
        weights = jax.device_put(weights, sharding.replicated(self._mesh))
        batches = evaluation_batches(rows, batch_size, limit)
        total, pending = None, None
        with jax.set_mesh(self._mesh):
            for batch in track(batches, label, math.ceil(min(limit or len(rows), len(rows)) / batch_size)):
                sums = self._sum_batch(weights, jax.device_put(batch, sharding.by_batch(self._mesh)))
                total, pending = _add(total, pending), sums  # a batch behind, so that the device never waits
        total = _add(total, pending)
        if not (tokens := int(total["tokens"])):
            raise InputError("The text to evaluate on is too short: it has no token to score.")
        loss = float(total["loss"]) / tokens
        bits_per_byte, heads = loss / math.log(2) / rows.bytes_per_target, total["heads"]
        return Scores(tokens, loss, bits_per_byte, float(total["right"]) / tokens, list(heads), head_means(heads))


def _add(total: Any, sums: Any) -> Any:
    sums = jax.tree.map(lambda x: np.asarray(x, np.float64), sums)
    return sums if total is None else jax.tree.map(np.add, total, sums)
