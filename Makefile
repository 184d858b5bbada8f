PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
DOWNLOAD := $(PYTHON) -m pip download --quiet --dest wheels --python-version 3.12 \
	--only-binary :all: --constraint constraints.txt
CLUSTER_TESTS := not slow
CONDA ?= micromamba
OLDEST := .venv-oldest
LOWEST := grep -oP '"\K[\w-]+(\[\w+\])?>=[\d.]+' pyproject.toml | sed -E 's/(\[.*\])?>=(.*)/==\2.*/'
# A network of its own, with no route out, whose processes all end with the command.
ISOLATED := unshare --map-root-user --net --pid --mount-proc --kill-child
# The tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run test slow-test oldest-test cluster-test gpu-check gpu-wheels mjlab-check bench cluster-bench ip

setup: $(VENV)/.installed

run: setup
	$(BIN)/launch-runtime --config pendulum

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

slow-test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'slow and not cluster'
	$(MAKE) cluster-test CLUSTER_TESTS=slow

# The tests, on the oldest release series of each package that pyproject.toml allows. torch comes from
# conda-forge, which has builds without CUDA.
oldest-test:
	$(CONDA) create --yes --quiet --prefix ./$(OLDEST) --channel conda-forge python=3.11 pip \
		"pytorch=$$($(LOWEST) | sed -n 's/^torch==//p')=cpu_mkl*"
	$(LOWEST) >$(OLDEST)/lowest.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/lowest.txt --editable '.[test]'
	$(OLDEST)/bin/python -m pytest --numprocesses 2 --dist worksteal

cluster-test: setup ip
	$(ISOLATED) $(BIN)/pytest -m 'cluster and $(CLUSTER_TESTS)' tests/cluster

cluster-bench: setup ip
	$(ISOLATED) $(BIN)/python -m benchmarks.cluster

ip:
	@command -v ip >/dev/null || (apt-get update -qq && apt-get install -qq -y iproute2)

# Needs no install and no network. It takes missing packages from wheels/, if that exists.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(OPTIONS)

# For a GPU machine that is offline and has Python 3.12, torch and numpy.
gpu-wheels:
	$(DOWNLOAD) cloudpickle hypothesis imageio msgpack omegaconf psutil pytest pytest-timeout \
		pytest-xdist pyyaml pyzmq safetensors importlib_metadata orjson pyvers rich tqdm \
		gymnasium glfw mujoco-core zstandard
	$(DOWNLOAD) --no-deps mujoco tensordict unilab
	rm wheels/numpy-*

# mjlab pins an older MuJoCo than the tests use, so it has an environment of its own.
mjlab-check:
	$(PYTHON) -m venv .venv-mjlab
	.venv-mjlab/bin/python -m pip install --quiet mjlab --editable '.[mujoco]'
	MUJOCO_GL=disable .venv-mjlab/bin/python -m benchmarks.mjlab_check $(OPTIONS)

bench: setup
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(PYTHON) -m venv .venv-sample-factory
	.venv-sample-factory/bin/python -m pip install --quiet sample-factory 'gymnasium[mujoco]<1' \
		$$(grep ^torch== constraints.txt)
	$(BIN)/python -m benchmarks

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[test]'
	touch $@
