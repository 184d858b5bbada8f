PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup run test bench

setup: $(VENV)/.installed

run: setup
	$(BIN)/launch-runtime --config pendulum

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

bench: setup
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m benchmarks.ring_round_trip
	$(BIN)/python -m benchmarks.collection
	$(BIN)/python -m benchmarks.whole_run

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[test]'
	touch $@
