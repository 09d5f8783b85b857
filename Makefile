PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST_OPTIONS := --numprocesses 2 --dist loadfile --no-loadscope-reorder
OLDEST ?= .venv-oldest
OLDEST_TORCH := $(shell sed -n 's/^torch==//p' constraints-oldest.txt)

.PHONY: demo test test-oldest lint

demo: .venv/installed
	$(BIN)/gradsift demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(PYTEST_OPTIONS) $(ARGS)

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest $(PYTEST_OPTIONS) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.PHONY: gpu-check
gpu-check: .venv/installed-dev
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

# The pip that comes with Python 3.11 takes twice as long to choose the wheels.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	$@ -m pip install --quiet --constraint constraints.txt --upgrade pip

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed

# On Linux, PyPI's builds of torch bring gigabytes of CUDA libraries. conda-forge has CPU builds.
# The old Starlette's test client needs httpx.
$(OLDEST)/installed: pyproject.toml constraints-oldest.txt
	micromamba create --yes --quiet --prefix $(abspath $(OLDEST)) \
		--override-channels --channel conda-forge \
		python=3.11 pip 'pytorch=$(OLDEST_TORCH)=cpu*' 'numpy<2'
	$(OLDEST)/bin/python -m pip install --constraint constraints-oldest.txt --editable '.[test]' httpx
	touch $@
