PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-oldest-triton lint

demo: $(VENV)/.installed
	$(BIN)/convforge run

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 16

test-oldest-triton: $(VENV)/.installed-test $(VENV)/triton-3.6
	PYTHONPATH=$(abspath $(VENV)/triton-3.6) $(BIN)/python -m pytest -q -n auto --maxprocesses 16 tests/test_compile.py -m "not once"

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/triton-3.6: | $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.6.0

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
