PYTHON ?= python3.12
BIN := .venv/bin
PACKAGES := --quiet --requirement requirements.txt --editable .

.PHONY: install quickstart test lint

install: .venv/installed

# uv installs in a quarter of pip's time. It does not read pip's settings, so pip takes over where uv fails.
.venv/installed: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==0.14.0
	$(BIN)/uv pip install --python=$(BIN)/python --compile-bytecode $(PACKAGES) || $(BIN)/python -m pip install $(PACKAGES)
	touch $@

quickstart: install
	$(BIN)/python train.py --config=configs/quickstart.gin --workdir=runs/quickstart
	$(BIN)/python eval.py --model=runs/quickstart --tokens=65536

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
