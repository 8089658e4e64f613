PYTHON ?= python3
SCENARIO ?= two-sinks
VENV := .venv
BIN := $(VENV)/bin
# pip does this for an ordinary install, but not for an editable one.
COMPILE := $(BIN)/python -m compileall -q bus cli xfer
PYTEST := $(BIN)/pytest -q --dist worksteal
# Each part by itself, and the main paths through real nodes.
QUICK_TESTS := tests/bus tests/xfer tests/fuzz $(wildcard tests/test_*.py) \
  $(patsubst %,tests/cli/test_%.py,send moving_watches nested_notices fixtures reference)
SIMULATION_TESTS := tests/scenarios/test_simulation.py

.PHONY: demo test test-slow test-simulation journeys conda lint reference installs screenshot bench scale clean

demo: $(VENV)/.xfer
	@$(BIN)/python -m scenarios.demo $(SCENARIO) $(if $(DIR),"$$DIR")

test: $(VENV)/.dev
	$(PYTEST) -n 6 $(QUICK_TESTS)

test-slow: $(VENV)/.dev
	$(PYTEST) -n 5 $(addprefix --ignore=,$(QUICK_TESTS) $(SIMULATION_TESTS))

# These need no time limit, since the simulation limits its own steps.
test-simulation: $(VENV)/.dev
	$(PYTEST) -n 2 --timeout=0 $(SIMULATION_TESTS)

journeys: $(VENV)/.dev
	JOURNEYS_DISK=$(DISK) $(BIN)/pytest -q -n 3 tests/journeys

conda:
	.ci/conda -n 3

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.xfer
	$(BIN)/python -m scenarios.reference

installs: $(VENV)/.xfer
	$(BIN)/python -m scenarios.installs

screenshot: $(VENV)/.dev
	$(BIN)/python -m scenarios.screenshot

bench: $(VENV)/.xfer
	@$(COMPILE)
	$(BIN)/python -m scenarios.benchmark

scale: $(VENV)/.xfer
	@$(COMPILE)
	$(BIN)/python -m scenarios.benchmark.scale $(CASE)

clean:
	rm -rf $(VENV) .hypothesis .*_cache

$(VENV)/.xfer: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "xfer needs Python 3.11 or later. Name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@$(COMPILE)
	@touch $@

$(VENV)/.dev: $(VENV)/.xfer
	$(BIN)/pip install -q -e '.[dev]'
	@touch $@
