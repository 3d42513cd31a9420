import base64
import functools
import itertools
import json
import zlib

import jax
import numpy as np
import pytest
import tokenizers
from browser import browser, page  # noqa: F401
from flax import nnx
from playwright.sync_api import expect
from unusual_mixers import HYBRID, Recurrent, TwoBranches

import attnlab
from attnlab import InputError, Linformer, Perceiver
from attnlab.attention import reference
from attnlab.cli.main import main
from attnlab.data.tokenizer_files import DEFINITION, TokenizerFiles
from attnlab.data.tokenizers import ByteTokenizer, HuggingFaceTokenizer
from attnlab.reports import viewer
from attnlab.reports.labels import token_labels
from attnlab.storage.runs import Run

# ruff: noqa: F811 (fixtures that are imported look redefined)

BYTES = ByteTokenizer()
TEXT = "</script><!--<img src=x onerror=alert(1)> $data é мир 😀"
IDS = np.insert(BYTES.encode(TEXT), 0, BYTES.start_id)
TINY = {"vocab_size": 257, "layers": 2, "width": 16, "heads": 2, "backend": "reference"}


@functools.cache
def tiny_model(**changes):
    """With large weights, so that heads differ."""
    structure, shapes = nnx.split(nnx.eval_shape(lambda: attnlab.build_model(attnlab.Model(**TINY | changes))))
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda x: jax.device_put(rng.normal(0, 0.6, x.shape).astype(np.float32)), shapes)
    return nnx.merge(structure, weights)


def true_weights(model, ids=IDS, **source):
    """For each layer, [heads, queries, keys]."""
    stats = model.read(ids[None], probe=jax.jit(lambda call, _: reference.weights(call)[0]), **source).stats
    return {layer: np.asarray(each.observed)[0] for layer, each in stats.items()}


def show(page, result, folder):
    page.goto(result.save(folder / "page.html").as_uri())
    page.wait_for_selector("body[data-ready]")


def choose(page, layer, head):
    page.get_by_title(f"{layer}, head {head}").click()
    expect(page.locator("#head-name")).to_have_text(f"{layer}, head {head}")


def check_hover(page, query, expected, own_keys=0):
    """`expected` is the query's row of weights, where summaries follow `own_keys` keys."""
    page.locator(f'#queries [data-index="{query}"]').hover()
    rows = page.locator("#ranking li").evaluate_all("rows => rows.map((row) => ({...row.dataset}))")
    keys = [int(row["index"]) + int(row["side"]) * own_keys for row in rows]
    weights = [float(row["weight"]) for row in rows]
    np.testing.assert_allclose(weights, expected[keys], atol=2e-4)
    np.testing.assert_allclose(weights, np.sort(expected)[::-1][: len(rows)], atol=2e-4)
    assert float(page.locator("#ranking .weight").first.inner_text()[:-1]) == pytest.approx(100 * weights[0], abs=0.06)
    pane = page.locator("#keys .pane").nth(int(rows[0]["side"]))
    assert "color: white" in pane.locator(f'[data-index="{rows[0]["index"]}"]').get_attribute("style")  # the darkest
    return keys


def test_a_decoder_sorts_hovers_and_keeps_text_as_text(page, tmp_path):
    model = tiny_model()
    truth = true_weights(model)
    show(page, attnlab.view(model, BYTES, TEXT, title="</title><b>run</b>"), tmp_path)
    assert page.locator("#queries .pane").text_content() == "<|start|>" + TEXT
    assert page.locator("#queries [data-index]").count() == len(IDS)
    assert page.title() == page.inner_text("h1") == "</title><b>run</b>"
    assert page.inner_text("#text-note") == ""

    entropy = {
        f"{layer}, head {head}": -(weights * np.log2(weights + 1e-30)).sum(axis=-1).mean()
        for layer, heads in truth.items()
        for head, weights in enumerate(heads)
    }
    rising = sorted(entropy, key=entropy.get)
    for label, order in {
        "Lowest entropy first": rising,
        "Highest entropy first": rising[::-1],
        "By layer": entropy,
    }.items():
        page.select_option("#order", label=label)
        assert page.locator(".head").evaluate_all("heads => heads.map((head) => head.title)") == list(order)

    choose(page, "layer_1", 1)
    assert page.inner_text("#head-entropy") == f"mean entropy {entropy['layer_1, head 1']:.2f} bits"
    for query in (5, len(IDS) - 2):  # the second is the third byte of a character
        check_hover(page, query, truth["layer_1"][1, query])
    page.locator('#queries [data-index="3"]').click()
    page.locator('#queries [data-index="9"]').hover()
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#query-name") == "of query 4, “c” (pinned)"


@pytest.mark.parametrize(
    ("changes", "layer", "axes"),
    [
        ({"attention": Linformer(rows=2, chunk=8, window=8), "layers": 1}, "layer_0", "tokens → tokens + summaries"),
        ({"attention": attnlab.TopK(3), "layers": 1}, "layer_0", "tokens → tokens"),
        ({"attention": Perceiver(24), "layers": 1}, "layer_0", "latents → tokens"),
        ({"attention": Perceiver(24), "shape": "encoder"}, "layer_1", "tokens → latents"),
        ({"shape": "encoder_decoder", "layers": 1}, "cross_0", "target → source"),
    ],
    ids=["Linformer", "top-k", "Perceiver AR", "Perceiver IO", "cross-attention"],
)
def test_other_shapes(page, tmp_path, changes, layer, axes):
    model, crosses = tiny_model(**changes), layer == "cross_0"
    target = TEXT[:23] if crosses else None
    truth = true_weights(model, IDS[:24], source=IDS[None]) if crosses else true_weights(model)
    show(page, attnlab.view(model, BYTES, TEXT, target), tmp_path)
    assert page.locator("#heads h3", has_text=layer).locator("span").inner_text() == axes
    choose(page, layer, 1)
    keys = check_hover(page, 20, truth[layer][1, 20], len(IDS))
    if "summaries" in axes:
        assert max(keys) >= len(IDS)
        assert page.locator("#keys .chip").nth(3).inner_text() == "8-15 #1"


def test_a_hybrid_shows_each_map_under_its_own_name_and_no_other(page, tmp_path):
    show(page, attnlab.view(tiny_model(**HYBRID), BYTES, TEXT), tmp_path)
    titles = page.locator(".head").evaluate_all("heads => heads.map((head) => head.title)")
    assert titles == ["layer_1/local, head 0", "layer_1/local, head 1", "layer_1/whole, head 0"]
    assert all(fact in page.inner_text("#facts") for fact in ("no attention map: layer_0, layer_2", "heads: 1 to 2"))
    choose(page, "layer_1/whole", 0)
    check_hover(page, 4, (np.arange(len(IDS)) <= 4) / 6)
    assert page.inner_text("#rest") == "The sink logit and all other keys: 16.7%"


@pytest.mark.thorough
def test_the_budget_counts_the_heads_of_every_named_map(page, tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "_CELLS", 3 * 16**2)  # the description says 2 heads, and the layer has 3
    show(page, attnlab.view(tiny_model(attention=TwoBranches, layers=1), BYTES, TEXT), tmp_path)
    assert page.locator("#plot canvas").evaluate("canvas => canvas.width") <= 16


def test_a_page_that_cannot_hold_all_pools_and_says_so(page, tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "_CELLS", 4 * 16**2)
    monkeypatch.setattr(viewer, "_LINKS", 4 * 10 * 12)
    truth = true_weights(tiny_model())["layer_0"][0]
    show(page, attnlab.view(tiny_model(), BYTES, TEXT, focus=30), tmp_path)
    assert "weight on 4 keys, averaged over 4 queries" in page.inner_text("#map-note")
    assert f"only 10 of the {len(IDS)} queries" in page.inner_text("#text-note")
    assert "only its 12 strongest keys" in page.inner_text("#text-note")
    assert len(check_hover(page, 33, truth[33])) == 12

    canvas = page.locator("#plot canvas")
    box = canvas.bounding_box()
    canvas.click(position={"x": box["width"] * 2.5 / 16, "y": box["height"] * 8.5 / 16})
    rows, columns, weight, _ = page.inner_text("#tip").splitlines()
    assert (rows, columns) == (f"from tokens 32\u201335  “{TEXT[31:35]}”", f"to tokens 8\u201311  “{TEXT[7:11]}”")
    assert float(weight[6:-1]) == pytest.approx(100 * truth[32:36, 8:12].sum() / 4, rel=0.07)
    assert page.inner_text("#query-name").startswith("of query 35")


def test_two_pages_share_a_notebook(page):
    page.set_content("".join(attnlab.view(tiny_model(), BYTES, text)._repr_html_() for text in (TEXT, TEXT[::-1])))
    for index, text in enumerate((TEXT, TEXT[::-1])):
        frame = page.locator("iframe").nth(index)
        assert frame.get_attribute("sandbox") == "allow-scripts"
        expect(frame.content_frame.locator("#keys .pane")).to_have_text("<|start|>" + text)


@pytest.mark.parametrize(("layers", "heads", "length"), [(4, 4, 512), (12, 12, 32768), (48, 64, viewer.MAX_TOKENS)])
def test_the_weights_fit_the_file_even_if_they_do_not_compress(layers, heads, length):
    detail = viewer.Detail.fitting(layers * heads, length)
    size = layers * heads * (1.5 * detail.size**2 + 4 * detail.queries * detail.top_k)
    assert len(base64.b64encode(zlib.compress(bytes(int(size)), 0))) < 23e6
    assert detail.top_k >= 12


def test_tokens_that_split_a_character_read_as_that_character():
    alphabet = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), "ĠÃ"]  # a space with half of "é"
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(alphabet, itertools.count())), [("Ġ", "Ã")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    merging = HuggingFaceTokenizer("merging", TokenizerFiles({DEFINITION: backend.to_str().encode()}))
    assert token_labels(merging, merging.encode("a é你")) == ["a", " é", None, "你", None, None]
    assert token_labels(BYTES, BYTES.encode("é你")[:-1]) == ["é", None, "<E4>", "<BD>"]


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"text": ""}, "empty"),
        ({}, {"text": itertools.repeat("endless " * 1000)}, "longer than the viewer's 131,072 tokens"),
        ({}, {"tokens": 0}, "1 to 131,072 tokens"),
        ({}, {"target": "a"}, "Only an encoder-decoder"),
        ({"attention": Recurrent}, {}, "no layer of this model has an attention map"),
        ({}, {"focus": 1000}, "from 0 to"),
        ({"positions": attnlab.Learned(), "max_length": 32}, {}, "Learned positions end .* --tokens=32"),
        ({"shape": "encoder_decoder", "layers": 1}, {"text": "a" * 2000}, "give its target"),
    ],
)
def test_bad_input(changes, arguments, message):
    with pytest.raises(InputError, match=message):
        attnlab.view(tiny_model(**changes), BYTES, **{"text": TEXT} | arguments)


def test_the_command_reads_a_pair_or_translates(page, tmp_path, monkeypatch, capsys):
    model = tiny_model(shape="encoder_decoder", layers=1)
    monkeypatch.setattr("attnlab.cli.process.set_up", lambda: None)
    for name, value in {"model": model, "model_config": model.config, "tokenizer": BYTES}.items():
        monkeypatch.setattr(Run, name, lambda *_, value=value: value)
    pairs, out = tmp_path / "pairs.jsonl", tmp_path / "new" / "page.html"
    pairs.write_text("\n".join(json.dumps({"source": text, "de": text[:23]}) for text in ("first", TEXT)))
    command = ["view", "--model=run", f"--out={out}"]
    from_table = [*command, f"--data={pairs}", "--set", "Data.target_field=de"]

    assert main([*from_table, "--document=2"]) == 0
    page.goto(out.as_uri())
    expect(page.locator("#facts")).to_contain_text(f"source: {len(IDS)} tokens · target: 24 tokens")
    assert main([*from_table, "--document=3"]) == 1
    assert "fewer than 3 documents" in capsys.readouterr().err

    assert main([*command, f"--text={TEXT}", "--tokens=24"]) == 0
    page.goto(out.as_uri())
    expect(page.locator("#facts")).to_contain_text("source: 24 tokens · target: 24 tokens · the target is the model's")
