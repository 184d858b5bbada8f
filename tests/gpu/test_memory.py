"""The budget of a GPU's memory."""

import pytest

from slipring import ConfigError, launch
from slipring.configs.loader import load_config
from slipring.runtime.budget import CUDA_CONTEXT, Budget
from slipring.runtime.plan import make_plan
from tests.runs import config, slow
from tests.simulated_cuda import simulated

pytestmark = pytest.mark.simulated_cuda


@pytest.mark.parametrize(
    ("env_device", "keys", "count"),
    [
        slow("cpu", {"eval_interval": 100}, 1),
        ("cpu", {"collector_tensor_device": "cuda", "inference_host": "process"}, 5),
        slow("cuda", {"device": "cpu", "eval_interval": 100}, 3),
        slow("cuda", {"collector_tensor_device": "cpu", "allow_cpu_carrier": True}, 3),
        ("cuda", {"mode": "serial"}, 1),
    ],
)
def test_it_counts_each_process_that_uses_the_gpu(run_dir, tmp_path, env_device, keys, count):
    keys = {"device": "cuda", "num_collectors": 2, "eval_episodes": 1} | keys
    tree = config(run_dir, "counting:OnTensors", **keys)
    tree["env"]["device"] = env_device
    (contexts := tmp_path / "contexts").mkdir()
    with simulated(contexts=contexts):
        budget = {item.name: item.nbytes for item in Budget(make_plan(load_config(tree))).items}
        launch(tree)
    assert budget["CUDA contexts"] // CUDA_CONTEXT == len(list(contexts.iterdir())) == count


def test_it_is_held_against_what_is_free(run_dir):
    # The simulated GPU has 16 GiB, of which other programs hold half.
    words = r"algo.replay_capacity: .*needs 13.0 GiB on cuda:0, which has 8.0 GiB free"
    with simulated(), pytest.raises(ConfigError, match=words):
        launch(config(run_dir, device="cuda", replay_capacity=150_000_000))
