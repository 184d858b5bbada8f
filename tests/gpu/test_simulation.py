"""The simulated GPU shows the mistakes that a real one would."""

import pickle

import pytest
import torch

from slipring.compiling.cuda import capture
from tests.simulated_cuda import simulated

pytestmark = pytest.mark.simulated_cuda


def outcomes(program):
    found = set()
    for seed in range(40):
        with simulated(seed):
            for _ in range(10):
                found.add(str(program()))
    return found


@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_that_does_not_wait_may_read_too_early(waits):
    def program():
        values, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            values += 1
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        return values.item()

    assert outcomes(program) == ({"1.0"} if waits else {"0.0", "1.0"})


@pytest.mark.parametrize("recorded", [True, False])
def test_freed_memory_is_overwritten_unless_its_other_stream_is_recorded(recorded):
    def program():
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            values = torch.ones(1, device="cuda")
        main.wait_stream(side)
        doubled = values * 2
        if recorded:
            values.record_stream(main)
        del values
        side.synchronize()
        return doubled.item()

    assert outcomes(program) == ({"2.0"} if recorded else {"2.0", "nan"})


def test_a_queued_copy_to_the_host_is_not_there_before_its_event():
    with simulated():
        values = torch.full((4,), 7.5, device="cuda").to("cpu", non_blocking=True)
        event = torch.cuda.current_stream().record_event()
        assert values.fill_(0).tolist() == [0] * 4
        event.synchronize()
        assert values.tolist() == [7.5] * 4


def test_a_graph_keeps_python_values_and_reads_tensors_anew():
    with simulated():
        values, scale = torch.ones(1, device="cuda"), [2]
        replay = capture(lambda: values * scale[0])
        scale[0] = 100
        values.fill_(3)
        assert replay().item() == 6


def test_devices_do_not_mix_and_no_event_leaves_its_process():
    with simulated():
        values = torch.ones(2, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            values.numpy()
        with pytest.raises(RuntimeError, match="recorder is killed"):
            pickle.dumps(torch.cuda.current_stream().record_event())
