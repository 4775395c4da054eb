# TORCH and TRITON are pip requirements. For ROCm or XPU, point TORCH at the vendor's index:
#   make demo TORCH="torch --index-url https://download.pytorch.org/whl/xpu"
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
TRITON ?= triton
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(BIN)/portable-fusions compare

test: lint
	$(BIN)/pytest -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH)
	touch $@

$(VENV)/.demo: pyproject.toml | $(VENV)/.torch
	$(BIN)/pip install -e ".[models]"
	touch $@

# A GPU build of torch brings its own Triton. A CPU build needs one for the interpreter.
$(VENV)/.dev: pyproject.toml | $(VENV)/.torch
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/pip install "$(TRITON); sys_platform == 'linux'"
	touch $@
