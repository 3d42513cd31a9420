import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import rel_entr
from unusual_mixers import Recurrent

import attnlab
from attnlab import Linformer, Perceiver
from attnlab.attention import backends, reference
from attnlab.attention.inputs import prepare
from attnlab.attention.running import run_attention
from attnlab.data.batches import Batch
from attnlab.evaluation import map_picture, maps
from attnlab.evaluation.links import strongest
from attnlab.evaluation.reach import measure_reach
from attnlab.sharding.mesh import make_mesh
from attnlab.sharding.placement import replicated

TINY = {"vocab_size": 257, "layers": 1, "width": 16, "heads": 2, "max_length": 64, "max_documents": 2}


def pooled_in_numpy(weights, pooled):
    """The panels that the full matrix [heads, queries, keys] gives."""
    weights = np.asarray(weights)
    rows = np.arange(0, pooled.queries.length, pooled.queries.cell)
    counts = np.add.reduceat(weights[0].sum(axis=-1) > 0, rows)
    means = np.add.reduceat(weights, rows, axis=1) / np.maximum(counts, 1)[:, None]
    lengths = [axis.length for axis in pooled.keys]
    pieces = np.split(means[..., -sum(lengths) :], np.cumsum(lengths)[:-1], axis=-1)
    return [
        np.add.reduceat(piece, np.arange(0, axis.length, axis.cell), axis=-1)
        for piece, axis in zip(pieces, pooled.keys, strict=True)
    ]


def check(pooled, weights):
    for panel, expected in zip(pooled.panels, pooled_in_numpy(weights, pooled), strict=True):
        np.testing.assert_allclose(panel, expected, atol=1e-5)
    assert sum(panel.sum(axis=-1) for panel in pooled.panels).max() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    "pattern",
    [
        attnlab.Causal(),
        attnlab.Window(9, sinks=2),
        attnlab.Strided(7),
        attnlab.Dilated(5, 3, causal=False),
        pytest.param(attnlab.Prefix(20), marks=pytest.mark.thorough),  # one span, as Causal is
        attnlab.TopK(5),
    ],
    ids=repr,
)
def test_patterns_with_packing_padding_and_shared_keys(pattern, monkeypatch):
    monkeypatch.setattr(maps, "_QUERY_CHUNK", 128)  # three chunks, of which the last overlaps
    rng = np.random.default_rng(0)
    q, k = (rng.normal(size=(1, 300, heads, 8)).astype(np.float32) for heads in (4, 2))
    ids = np.repeat([1, 2, 0], [110, 160, 30])[None]
    # A query whose keys all get -1e9 averages them, and its log-sum-exp then needs more than a float32.
    bias = (
        np.where(np.arange(300) % 7, 0, -1e9)[:, None] if isinstance(pattern, attnlab.Window | attnlab.TopK) else None
    )

    @jax.jit
    def read(q, k, ids):
        call = prepare(q, k, k, pattern, segment_ids=ids, bias=bias)
        return maps.pool(call, run_attention(call, backends.XLA, True)[1], size=23), reference.weights(call)[0][0]

    pooled, weights = read(q, k, ids)
    assert pooled.panels[0].shape == (4, 22, 22)
    check(pooled, weights)


@pytest.mark.thorough
def test_maps_and_reach_follow_a_mask_and_a_sink_logit_but_not_dropout(monkeypatch):
    monkeypatch.setattr(maps, "_QUERY_CHUNK", 32)
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 1, 72, 2, 4)).astype(np.float32)
    mask = (rng.random((1, 2, 72, 72)) < 0.5) | np.eye(72, dtype=bool)
    sink_logits = np.array([0.0, 2.0], np.float32)
    visible = np.tril(mask[0])
    exponentials = visible * np.exp(np.einsum("qhd,khd->hqk", q[0], k[0], dtype=float) / 2)
    weights = exponentials / (exponentials.sum(axis=-1) + np.exp(sink_logits)[:, None])[..., None]

    @jax.jit
    def read(mask):
        options = {"mask": mask, "sink_logits": sink_logits, "dropout_rate": 0.5, "dropout_key": jax.random.key(0)}
        inputs = prepare(q, k, k[..., :2], attnlab.Causal(), **options)
        _, stats = run_attention(inputs, backends.XLA, True)
        return maps.pool(inputs, stats, size=72), strongest(inputs, stats, 30, 8, 3), measure_reach(inputs, stats)

    pooled, links, reach = read(mask)
    np.testing.assert_allclose(pooled.panels[0], weights, atol=1e-5)
    np.testing.assert_array_equal(links.keys, np.argsort(-weights[:, 30:38])[..., :3])
    with_sink = np.concatenate([weights, 1 - weights.sum(axis=-1, keepdims=True)], axis=-1)
    divergence = rel_entr(with_sink, 1 / (visible.sum(axis=-1, keepdims=True) + 1)).sum(axis=-1) / np.log(2)
    np.testing.assert_allclose(reach["kl_from_uniform_bits"][0], divergence, atol=1e-4)


SHAPES = {
    "causal Linformer": (
        {"attention": Linformer(rows=2, chunk=8, window=8), "positions": attnlab.Alibi()},
        {"layer_0": "40 tokens: 40 tokens, 10 summaries"},
    ),
    "Linformer": (
        {"shape": "encoder", "attention": Linformer(rows=6, causal=False)},
        {"layer_0": "40 tokens: 6 summaries"},
    ),
    "Perceiver AR": (
        {"attention": Perceiver(12), "layers": 2},
        {"layer_0": "12 latents: 40 tokens", "layer_1": "12 latents: 12 latents"},
    ),
    "Perceiver IO": (
        {"shape": "encoder", "attention": Perceiver(12), "layers": 3},
        {"layer_0": "12 latents: 40 tokens", "layer_1": "12 latents: 12 latents", "layer_2": "40 tokens: 12 latents"},
    ),
    "encoder-decoder": (
        {"shape": "encoder_decoder"},
        {"encoder_0": "25 source: 25 source", "decoder_0": "40 target: 40 target", "cross_0": "40 target: 25 source"},
    ),
}


@pytest.mark.parametrize(("changes", "axes"), SHAPES.values(), ids=SHAPES)
def test_model_shapes(changes, axes):
    config = attnlab.Model(**TINY | changes | {"backend": "reference"})
    structure, shapes = nnx.split(nnx.eval_shape(lambda: attnlab.build_model(config)))
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)
    tokens = rng.integers(257, size=(1, 40))
    source = {"source": tokens[:, :25]} if config.shape == "encoder_decoder" else {}

    def probe(call, stats):
        return maps.pool(call, stats, size=16), reference.weights(call)[0][0]

    stats = jax.jit(lambda weights: nnx.merge(structure, weights).read(tokens, probe=probe, **source).stats)(weights)
    model = nnx.merge(structure, weights)
    named = {layer: each.observed[0].at_site(model.site(layer)) for layer, each in stats.items()}
    assert list(named) == list(axes)
    for layer, pooled in named.items():
        check(pooled, stats[layer].observed[1])
        rows, *columns = (f"{axis.length} {axis.name}" for axis in (pooled.queries, *pooled.keys))
        assert f"{rows}: {', '.join(columns)}" == axes[layer]


def test_the_picture_shows_the_first_row_of_the_layers_that_have_maps_under_a_mesh():
    config = attnlab.Model(**TINY | {"attention": (Recurrent, attnlab.Causal()), "layers": 2})
    structure, weights = nnx.split(attnlab.build_model(config))
    tokens = np.arange(4 * 32).reshape(4, 32)
    ids = np.ones_like(tokens)
    ids[0, 16:] = 2
    mesh = make_mesh({"data": 2})
    with jax.set_mesh(mesh):
        picture = maps.MapDrawer(structure)(
            jax.device_put(weights, replicated(mesh)), Batch(tokens, ids, tokens, ids > 0)
        )
    assert picture.dtype == np.uint8 and len(picture) < 2 * map_picture.TILE
    tile = map_picture.TILE
    top = map_picture.TOP_MARGIN
    for left in (map_picture.LEFT_MARGIN, picture.shape[1] - tile - 2 * map_picture.GAP):
        cells = picture[top : top + tile : 4, left : left + tile : 4]
        seen = (cells != map_picture.palette()[0]).any(axis=-1)
        np.testing.assert_array_equal(seen, np.tril(ids[0, :, None] == ids[0]))
        np.testing.assert_array_equal(cells[0, 0], map_picture.palette()[255])  # the first query has one key


def test_a_model_without_attention_has_no_picture():
    structure, weights = nnx.split(attnlab.build_model(attnlab.Model(**TINY, attention=Recurrent)))
    ones = np.ones((1, 8), np.int32)
    assert maps.MapDrawer(structure)(weights, Batch(ones, ones, ones, ones > 0)) is None
