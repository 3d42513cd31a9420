"""Runs what the manual shows, at a small size, with small local models under the Hub's names."""

import contextlib
import dataclasses
import gzip
import itertools
import json
import re
import shlex
import shutil
import sys

import pytest
from runs import ROOT, make_project, sets

import attnlab
from attnlab.cli.arms import Sweep
from attnlab.cli.config import KINDS, Config, read_configs
from attnlab.cli.main import main, parser
from attnlab.data.tokenizers import load_tokenizer
from attnlab.storage.descriptions import parameters
from attnlab.training import loop

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "".join(page.read_text() for page in PAGES)
SMALL = """
STEPS = 2
BATCH_SIZE = 8
SEQ_LEN = 32
MESH = {'data': 1}
Training.validation_tokens = 64
"""
NARROW = "Model.layers = 1\nModel.width = 16\nModel.heads = 2\n"
PAGES_WITH_PICTURES = ("variants.md", "extending.md")  # the attention maps of the others would show nothing new
NUMBERS = itertools.count()
OTHER_TOOLS = ("make ", "source ", "tensorboard ", ".ci/run", "python -m pytest")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with contextlib.chdir(folder):
        make_project(folder)
        for name in ("my_texts", "other_texts", "books/train", "books/valid"):
            shutil.copytree("texts", name)
        for name in ("book.txt", "chapter.txt", "long.txt"):
            shutil.copy("texts/0.txt", name)
        words = [{"body": f"post {n} " * 9, "source": f"a {n}", "target": f"{n} a"} for n in range(60)]
        (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in words))
        (folder / "posts.jsonl.gz").write_bytes(gzip.compress((folder / "pairs.jsonl").read_bytes()))
        (folder / "small.gin").write_text(SMALL)
        (folder / "narrow.gin").write_text(NARROW)
        llama = attnlab.Model(layers=1, width=16, heads=2, vocab_size=257, max_length=1024)
        gpt2 = dataclasses.replace(llama, positions=attnlab.Learned(), norm="layer", activation="gelu", bias=True)
        for name, model in (("HuggingFaceTB/SmolLM2-135M", llama), ("openai-community/gpt2", gpt2)):
            attnlab.export(attnlab.build_model(model), load_tokenizer("bytes"), name)
        # The manual shows these two commands too, so their programs are compiled once and then found in the cache.
        run_line("attnlab train --config=configs/quickstart.gin --data=my_texts --workdir=stored/first")
        run_line("attnlab train --config=configs/encoder_decoder.gin --data=pairs.jsonl --workdir=stored/translator")
    return folder


def shrunk(arguments):
    """The flags to add. What would take long, or needs the network, is checked and not trained."""
    command, line = arguments[0], " ".join(arguments)
    sizes = ["--config=small.gin", *["--config=narrow.gin"] * ("--model" not in line)]
    if command == "train":
        data = ["--data=pairs.jsonl", *sets("Data.source_field=source", "Data.target_field=target")] * ("wmt" in line)
        tokenizer = sets("Data.tokenizer=bytes", "Data.validation_split=None", "Data.subset=None") * ("wmt" in line)
        return [*sizes, *data, *tokenizer, *[f"--workdir=runs/{next(NUMBERS)}"] * ("--workdir" not in line)]
    if command == "doctor":
        return sizes
    if command == "bench":
        return [*sizes, "--prompts=8", "--lengths=64", *["--only=data"] * ("--only" not in line)]
    return {"sweep": ["--config=narrow.gin", "--dry-run"], "eval": ["--tokens=64", "--batch-size=2"]}.get(command, [])


def train_shrunk(experiment, workdir):
    """Stands in for `attnlab.train`, at the sizes that the commands get."""
    model = dataclasses.replace(experiment.model, width=16, heads=2)
    objective = dataclasses.replace(experiment.objective, seq_len=32)
    training = dataclasses.replace(experiment.training, steps=2, mesh={"data": 1}, validation_tokens=64)
    loop.train(dataclasses.replace(experiment, model=model, objective=objective, training=training), workdir)


def run_line(line):
    arguments = shlex.split(re.sub(r"^python (train|eval)\.py", r"attnlab \1", line), comments=True)
    if arguments[0] == "attnlab":
        assert main([*arguments[1:], *shrunk(arguments[1:])]) == 0, line
    elif not line.startswith(OTHER_TOOLS):  # a benchmark or a long check: it must exist, and have these flags
        path = ROOT / (arguments[2].replace(".", "/") if arguments[1] == "-m" else arguments[1])
        source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        assert all(re.search(f'"(--)?{flag}"', source) for flag in re.findall(r"--([\w-]+)", line)), line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_commands_and_examples_run(page, workspace, monkeypatch, request):
    if page.name not in PAGES_WITH_PICTURES:
        request.getfixturevalue("without_plots")
    monkeypatch.chdir(workspace)
    monkeypatch.syspath_prepend(workspace)
    assert attnlab.train is loop.train
    monkeypatch.setattr(attnlab, "train", train_shrunk)
    for name in ("runs", "hf_model"):
        shutil.rmtree(name, ignore_errors=True)
    if not re.search(r"--workdir=runs/first", page.read_text()):
        shutil.copytree("stored", "runs")
    names = {"attnlab": attnlab}
    for language, text in blocks(page):
        if file := re.match(r"# (\w+\.(py|gin))\n", text):
            (workspace / file[1]).write_text(text)
        elif language == "python":
            exec(text, names)
        elif language == "gin":
            (workspace / "shown.gin").write_text(text)
            if "Sweep." in text:
                run_line("attnlab sweep --config=shown.gin --data=my_texts")
            else:
                Config(read_configs(["configs/attention/window.gin", "shown.gin"])).experiment()
        else:
            for line in text.replace("\\\n", "").splitlines():
                run_line(line)
    sys.modules.pop("mine", None)


def test_every_command_setting_and_python_name_is_in_the_manual():
    commands = parser()._subparsers._group_actions[0].choices
    settings = {name for kind in (*KINDS.values(), Sweep) for name in parameters(kind)}
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL))))
    assert {*commands, *settings, *attnlab.__all__} - words == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
