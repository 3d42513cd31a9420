PYTHON ?= python3.12
BIN := .venv/bin

.PHONY: install quickstart test lint

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

quickstart: install
	$(BIN)/python train.py --config=configs/quickstart.gin --workdir=runs/quickstart
	$(BIN)/python eval.py --model=runs/quickstart --tokens=65536

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
