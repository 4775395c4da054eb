# BACKEND (cuda, rocm or xpu) installs that vendor's torch, into an environment of its own.
# Otherwise TORCH and TRITON are the pip requirements.
PYTHON ?= python3
ifeq ($(origin BACKEND),command line)
ifeq ($(wildcard backends/$(BACKEND)/requirements.txt),)
$(error unknown BACKEND '$(BACKEND)'; valid backends: cuda, rocm, xpu)
endif
VENV ?= .venv-$(BACKEND)
TORCH ?= -r backends/$(BACKEND)/requirements.txt
endif
VENV ?= .venv
TORCH ?= torch
TRITON ?= triton
BIN := $(VENV)/bin
NOX := $(BIN)/nox -f ci/noxfile.py

.PHONY: demo test lint prove ci

demo: $(VENV)/.demo
	$(BIN)/portable-fusions compare

# The quick cells of the matrix.
test: $(VENV)/.dev
	$(NOX) --stop-on-first-error

lint: $(VENV)/.dev
	$(NOX) -s lint

# On a GPU: writes the record to send in.
prove: $(VENV)/.dev
	$(BIN)/python -m ci.hardware $(BACKEND)

# One cell of the matrix or, with no CELL, their list.
ci: $(VENV)/.dev
	$(NOX) $(if $(CELL),-s $(CELL),--list)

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
