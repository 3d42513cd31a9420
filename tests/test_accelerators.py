"""Accelerators that are not here: which backends serve a call on each, and that each lowers for its device."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import SCORE_MODS, STATISTICS, all_score_mods, both_passes, cotangents_of, on_card, with_jnp
from jax.sharding import AbstractDevice
from small_models import small

import attnlab
from attnlab import Alibi, Causal, Full, InputError, Strided, TopK, Window
from attnlab.attention import backends, selection
from attnlab.attention.devices import current_device
from attnlab.attention.inputs import prepare
from attnlab.attention.running import run_attention
from attnlab.data.batches import Batch
from attnlab.kernels import blocks
from attnlab.models.build import abstract_model
from attnlab.models.positions import AlibiScores
from attnlab.sharding.mesh import make_mesh
from attnlab.training.step import StepSpec, initial_state, train_step

A100, H100, B200, T4, TPU = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA B200", "Tesla T4", "TPU v5 lite"
PACKED = {"segment_ids": np.ones((1, 64), np.int32)}
DROPOUT = {"dropout_rate": 0.1, "dropout_key": np.zeros(2, np.uint32)}


def call_of(pattern, shape=(1, 64, 3, 64), dtype="bfloat16", value_dim=None, **options):
    x = jax.ShapeDtypeStruct(shape, dtype)
    v = x.update(shape=(*shape[:3], value_dim or shape[3]))
    return jax.eval_shape(lambda x, v: prepare(x, x, v, pattern, **options), x, v)


LATENT = call_of(Causal(), (1, 64, 3, 192), value_dim=128)


@pytest.mark.parametrize(
    ("card", "call", "serving"),
    [
        (H100, call_of(Causal()), "cudnn pallas triton xla"),
        (H100, call_of(Window(9), **PACKED), "cudnn pallas triton xla"),
        (H100, call_of(Full(), (1, 64, 3, 256)), "cudnn triton xla"),
        (H100, call_of(Causal(), dtype="float16"), "cudnn triton xla"),
        (H100, call_of(Causal(), dtype="float32"), "triton xla"),
        (H100, call_of(Window(9, sinks=1)), "pallas triton xla"),
        (H100, call_of(Causal(), query_offset=3), "pallas triton xla"),
        (H100, call_of(TopK(4)), "xla"),
        (H100, call_of(Causal(), bias=np.zeros(64)), "xla"),
        ("NVIDIA GH200 480GB", call_of(Strided(8)), "pallas triton xla"),
        (B200, call_of(Causal(), **PACKED), "cudnn triton xla"),
        (A100, call_of(Causal(), **PACKED), "cudnn triton xla"),
        (A100, call_of(Full(), (1, 64, 3, 256)), "triton xla"),
        (A100, call_of(Causal(), (1, 524288, 40, 96)), "cudnn xla"),  # padded to 128 wide, its offsets would wrap
        (A100, call_of(Strided(8192), (1, 32768, 4, 256)), "triton xla"),
        (A100, call_of(Strided(8192), (2, 32768, 4, 256)), "xla"),  # each 4 rows would be padded to 128
        (T4, call_of(Causal(), dtype="float16"), "xla"),
        (TPU, call_of(Strided(4)), "pallas xla"),
        (H100, call_of(Causal(), value_dim=32), "cudnn pallas triton xla"),
        (H100, call_of(Causal(), value_dim=512), "xla"),
        (H100, LATENT, "cudnn triton xla"),
        (A100, LATENT, "triton xla"),
        (TPU, LATENT, "pallas xla"),
        (H100, call_of(Causal(), **DROPOUT), "triton xla"),
        (TPU, call_of(Causal(), **DROPOUT), "xla"),
        (H100, call_of(Full(), mask=np.arange(64) % 2 == 0), "xla"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_which_backends_serve_a_call(card, call, serving):
    with on_card(card):
        device = current_device()
        able = [
            each for each in backends.BACKENDS if each.runs_on(device) and not each.unsupported_reason(call, device)
        ]
    assert {backend.name for backend in able} == set(serving.split())


def chosen(card, requested, pattern, shape=(1, 64, 3, 64), dtype="bfloat16", exact_entropy=True, **options):
    def choose(x):
        return selection.choose(requested, prepare(x, x, x, pattern, **options), exact_entropy)

    with on_card(card):
        return jax.eval_shape(choose, jax.ShapeDtypeStruct(shape, dtype))


def test_cudnn_packs_from_hopper_on_and_gives_way_to_per_query_statistics():
    on_ampere, on_hopper = (chosen(card, "auto", Causal(), exact_entropy=False, **PACKED) for card in (A100, H100))
    assert (on_ampere.label, on_ampere.fallback.label) == ("cudnn (unpacked)", "triton")
    assert (on_hopper.label, on_hopper.fallback.label) == ("cudnn", "pallas")
    assert [chosen(card, "auto", Causal()).label for card in (A100, H100, B200)] == ["triton", "pallas", "triton"]
    assert chosen(B200, "triton", Causal()).compute_capability == 100


def lgamma(score, head, query, key):
    return jax.lax.lgamma(score)


@pytest.mark.parametrize(
    ("card", "requested", "arguments", "reason"),
    [
        (A100, "pallas", {}, "needs a Hopper GPU or a TPU"),
        (T4, "cudnn", {}, "from Ampere on"),
        (H100, "pallas", {"dtype": "float32"}, "needs bfloat16"),
        (H100, "pallas", {"shape": (1, 64, 3, 256)}, "up to 128 wide"),
        (H100, "pallas", {"pattern": TopK(4)}, "TopK"),
        (H100, "pallas", {"bias": np.zeros(64)}, "bias"),
        (H100, "pallas", {"score_mod": lgamma}, "cannot compile"),
        (A100, "triton", {"score_mod": lgamma}, "it uses lgamma"),
        (A100, "triton", {"shape": (1, 524288, 40, 96)}, "would pad q or k to over 2,147,483,647"),
        (H100, "cudnn", {}, "gives no statistics"),
        (H100, "cudnn", {"pattern": Strided(4), "exact_entropy": False}, "serves Full"),
    ],
)
def test_a_named_backend_says_why_it_cannot_serve(card, requested, arguments, reason):
    with pytest.raises(InputError, match=reason):
        chosen(card, requested, **{"pattern": Causal()} | arguments)


@pytest.mark.parametrize(("card", "dtype"), [(A100, "bfloat16"), (TPU, "bfloat16"), (T4, "float32"), (None, "float32")])
def test_a_model_computes_in_bfloat16_where_the_device_has_it(card, dtype):
    with on_card(card) if card else jax.default_device(jax.devices("cpu")[0]):
        assert small().with_dtype().dtype == dtype and small(dtype="float32").with_dtype().dtype == "float32"
        model = abstract_model(small(layers=1, backend="xla"))
        assert jax.eval_shape(lambda model: model.read(np.ones((1, 4), int)).hidden, model).dtype == dtype


def lowered(card, dim, pattern, score_mod, through, value_dim=None):
    def run(q, k):
        call = prepare(q, k, k[..., :value_dim], pattern, score_mod=score_mod)
        return both_passes(selection.choose("pallas", call), call, q[..., :value_dim], **cotangents_of(through, q))

    q, k = (jax.ShapeDtypeStruct((2, 1100, heads, dim), jnp.bfloat16) for heads in (6, 2))
    with on_card(card):
        return jax.jit(run).trace(q, k).lower(lowering_platforms=("tpu" if card == TPU else "cuda",)).as_text()


thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("dim", "pattern", "score_mod", "through"),
    [
        (128, Causal(), None, ()),
        (64, Causal(), with_jnp(all_score_mods), STATISTICS),
        thorough(64, Causal(), with_jnp(all_score_mods), ()),
        thorough(48, Window(100, sinks=4), None, STATISTICS),
        thorough(96, Strided(16), AlibiScores(6), ()),
        *(thorough(64, Causal(), with_jnp(score_mod), ()) for score_mod in SCORE_MODS.values()),
    ],
)
def test_pallas_lowers_for_cuda(dim, pattern, score_mod, through):
    assert lowered(H100, dim, pattern, score_mod, through).count("@mosaic_gpu") >= 2


@pytest.mark.parametrize(
    ("pattern", "score_mod", "through"),
    [(Window(100, sinks=4), None, ()), (Strided(4), with_jnp(all_score_mods), STATISTICS)],
    ids=["sinks", "strided"],
)
def test_pallas_lowers_for_a_tpu(pattern, score_mod, through):
    assert lowered(TPU, 192, pattern, score_mod, through, value_dim=96).count("@tpu_custom_call") == 6


def traced_step(card, sizes, **settings):
    """Under a real mesh, as in training, but with devices that seem to be that card."""
    config = small(**{"layers": 1, "width": 128, "dtype": "bfloat16"} | settings)
    spec, ids = StepSpec.of(attnlab.Experiment(config)), np.ones((2, 128), np.int32)
    state, mesh = jax.eval_shape(lambda: initial_state(spec, 0, {})), make_mesh({"data": 1} | sizes)
    device = AbstractDevice(card, None, "tpu" if card == TPU else "gpu")
    with jax.set_mesh(mesh), jax.sharding.use_abstract_mesh(mesh.abstract_mesh.update(abstract_device=device)):
        traced = jax.jit(lambda *arguments: train_step(spec, *arguments)).trace(
            state, Batch(ids, ids, ids, ids > 0), 0, 0
        )
        return traced, traced.out_info[1].heads.stacked[0].backend


def test_alibi_on_several_tpu_chips_runs_on_the_kernel_that_the_step_names():
    traced, backend = traced_step(TPU, {"data": 2, "tensor": 2}, positions=Alibi())
    assert backend.name == "pallas" and str(traced.jaxpr).count("pallas_call") >= 3


def launches():
    def launch(*inputs, out_type, **options):
        return [jnp.zeros(each.shape, each.dtype) for each in out_type]

    return mock.patch("jax_triton.triton_call", side_effect=launch)


@pytest.mark.parametrize("sizes", [{}, {"tensor": 2, "context": 2}], ids=str)
def test_a_training_step_traces_through_triton(sizes):
    pytest.importorskip("jax_triton")
    with launches() as launch:
        _, backend = traced_step(A100, sizes, positions=Alibi(), remat=True)
    launched = {call.kwargs["kernel"].__name__ for call in launch.call_args_list}
    assert backend.name == "triton" and launched == {"forward", "backward_queries", "backward_keys"}


@pytest.mark.parametrize(("capability", "newest"), [(80, 80), (89, 80), (90, 80), (100, 87), (120, 87)])
def test_triton_writes_ptx_that_an_older_toolkit_reads(capability, newest):
    """CUDA 12.0 reads PTX 8.0, and CUDA 12.8, the first that knows Blackwell, reads 8.7."""
    pytest.importorskip("jax_triton")
    backend = backends.Triton(compute_capability=capability)
    with launches() as launch:
        jax.eval_shape(lambda call: run_attention(call, backend, True), call_of(Causal()))
    assert launch.call_args.kwargs["backend_options"]["ptx_version"] <= newest


def test_block_tables_and_documents_need_no_loop():
    """On a GPU, each turn of a loop launches several kernels."""

    def tables(x, ids):
        call = prepare(x, x, x, Window(256), segment_ids=ids, query_segment_ids=ids)
        return blocks.query_blocks(call.parts[0].start, call.parts[0].end, 32768, 128, 64)

    shapes = jax.ShapeDtypeStruct((1, 32768, 1, 8), jnp.bfloat16), jax.ShapeDtypeStruct((1, 32768), jnp.int32)
    assert not re.search(r"\bwhile\b", jax.jit(tables).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text())


class Widening(attnlab.Attention):
    def mix(self, q, k, v, context):
        return super().mix(q, k * jnp.ones(k.shape[3], jnp.float32), v, context)


def test_a_users_float32_weights_do_not_break_a_bfloat16_model():
    model = abstract_model(small(layers=1, attention=Widening, dtype="bfloat16"))
    assert jax.eval_shape(lambda model: model.read(np.ones((1, 4), int)).hidden, model).dtype == jnp.bfloat16
