import pytest
import torch

from slipring.configs import TrainingConfig
from slipring.runtime import topology


@pytest.mark.parametrize(
    ("cores", "work", "ratio", "collectors", "threads"),
    [
        (1, 3e8, 1, 1, 1),
        (2, 3e8, 1, 2, 2),
        (2, 3e8, 1 / 128, 2, 1),
        (2, 5e6, 8, 2, 1),
        (2, 2e7, 1, 2, 2),
        (16, 3e8, 1 / 128, 8, 7),
        (128, 3e8, 1, 64, 15),
    ],
)
def test_collectors_and_threads_follow_the_cores(cores, work, ratio, collectors, threads):
    assert topology.num_collectors(TrainingConfig(), 256, cores, "cpu") == collectors
    assert (
        topology.learner_threads(cores, collectors, "cpu", int(work), 256 * ratio, 256) == threads
    )


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_bf16_is_chosen_only_where_it_is_native(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert topology.precision(TrainingConfig(), "cpu") == expected


def test_a_torch_that_cannot_tell_gets_fp32_and_a_warning(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    with pytest.warns(UserWarning, match="auto is fp32"):
        assert topology.precision(TrainingConfig(), "cpu") == "fp32"
