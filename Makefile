PYTHON ?= python3.12
CUDA_EXTRA ?= cuda
BIN := .venv/bin
PACKAGES := --quiet --requirement requirements.txt --editable .

.PHONY: install quickstart test lint gpu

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
	$(BIN)/mypy $(if $(CI),--cache-dir=/dev/null)

# GPU_PYTHON names a Python that has attnlab's packages already. Without it, they are installed here with CUDA's.
gpu: $(if $(GPU_PYTHON),,.venv/installed-$(CUDA_EXTRA))
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu $(if $(DATA),--data="$(DATA)") $(if $(TORCH_PYTHON),--torch-python="$(TORCH_PYTHON)")

.venv/installed-$(CUDA_EXTRA): .venv/installed
	$(BIN)/python -m pip install --quiet --constraint requirements.txt --editable ".[$(CUDA_EXTRA),peers]"
	touch $@
