PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A network of its own, with no route out, whose processes all end with the command.
ISOLATED := unshare --map-root-user --net --pid --mount-proc --kill-child

.PHONY: setup run test cluster-test gpu-check gpu-wheels bench cluster-bench ip

setup: $(VENV)/.installed

run: setup
	$(BIN)/launch-runtime --config pendulum

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

cluster-test: setup ip
	$(ISOLATED) $(BIN)/pytest -m cluster tests/cluster

cluster-bench: setup ip
	$(ISOLATED) $(BIN)/python -m benchmarks.cluster

ip:
	@command -v ip >/dev/null || (apt-get update -qq && apt-get install -qq -y iproute2)

# Needs no install and no network. It takes missing packages from wheels/, if that exists.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

# For a GPU machine that is offline and has Python 3.12, torch and numpy.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest wheels --python-version 3.12 --only-binary :all: \
		--constraint constraints.txt cloudpickle gymnasium hypothesis msgpack omegaconf psutil \
		pytest pytest-timeout pyyaml pyzmq safetensors importlib_metadata orjson pyvers rich
	$(PYTHON) -m pip download --quiet --dest wheels --python-version 3.12 --only-binary :all: \
		--no-deps tensordict unilab

bench: setup
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[test]'
	touch $@
