# Each target sets up what it needs in $(VENV).

PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(shell find csrc -type f -not -name '*.pyc')

.PHONY: demo test test-packaging lint benchmark clean

demo: $(VENV)/.sed
	$(BIN)/lobcod-sed demo

# Threads that sleep when idle let the test processes share the cores.
test: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-packaging: $(VENV)/.dev
	$(BIN)/pip install --group packaging
	LOBCOD_TEST_PACKAGING=1 $(BIN)/pytest tests/test_packaging.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/pytest benchmarks --benchmark-only

clean:
	rm -rf $(VENV) build dist wheelhouse *.egg-info lobcod_ops/*.so lobcod_ops/*.unbuilt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.sed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --editable ".[sed]"
	touch $@

$(VENV)/.dev: $(VENV)/.sed
	$(BIN)/pip install --group dev
	$(BIN)/pip install --no-deps --group oracles
	touch $@
