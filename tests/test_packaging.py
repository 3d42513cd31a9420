import ast
import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib

from runs import ROOT, losses, sets, start


def test_the_wheel_trains_away_from_the_checkout_and_prints_only_its_own_lines(tmp_path):
    assert start("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}").wait() == 0
    [wheel], site = tmp_path.glob("*.whl"), tmp_path / "site"
    assert start("-m", "pip", "install", "--no-deps", "--no-index", f"--target={site}", wheel).wait() == 0
    # The other tests trade XLA's optimisations for compile time. This one compiles as a user's run does.
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "XLA_FLAGS": ""}}
    where = "from attnlab.cli.gin_files import SHIPPED; print(SHIPPED)"
    assert subprocess.check_output([sys.executable, "-c", where], text=True, **away).strip() == str(site / "attnlab")
    small = sets("STEPS=2", "Model.layers=1", "Training.validation_tokens=256", "MESH={'data': 1}")
    lines = start(site / "bin" / "attnlab", "train", "--config=configs/quickstart.gin", *small, **away).communicate()[1]
    assert [step for step, _ in losses(tmp_path / "runs" / "quickstart")] == [2], lines
    ours = r"Tokenising |[\d,]+ parameters |\w+ text: |Training in |Attention runs on |Step \d|Watch it|Score it"
    ours += r"|[\d.]+% of Python's standard library is left out"
    assert [line for line in lines.splitlines() if not re.match(ours, line)] == []
    assets = {path.name for path in (ROOT / "attnlab" / "reports").glob("viewer*")}
    assert assets == {path.name for path in (site / "attnlab" / "reports").glob("viewer*")}


def test_help_imports_nothing_heavy():
    imported = start("-X", "importtime", "-m", "attnlab", "train", "--help", stdout=subprocess.PIPE).communicate()[1]
    assert "argparse" in imported and not re.search(r"\b(jax|numpy|rich)\b", imported)


def test_the_dependencies_are_what_the_package_imports():
    nodes = [node for path in (ROOT / "attnlab").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    optional = {"jax_triton", "triton", "torch", "transformers"}  # the cuda extra, and the peer's own Python
    standard = {*sys.stdlib_module_names, "compression"}  # from Python 3.14 on, the latter replaces backports.zstd
    modules = {name.partition(".")[0] for name in names} - {"attnlab", *standard, *optional}
    owners = importlib.metadata.packages_distributions()
    imported = {owners[module][0].replace("_", "-") for module in modules}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w.-]+", each)[0] for each in listed} == imported | {"tensorboard"}
