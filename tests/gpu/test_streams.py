"""Each hand-over between a stream and the host, or another stream, waits for the work before it."""

import numpy as np
import pytest
import torch

from slipring.compiling.cuda import capture
from slipring.ipc.weight_board import WeightReader
from slipring.learner.uploads import SlotUploader
from tests.parts import Parts, exhaust
from tests.simulated_cuda import simulated

pytestmark = pytest.mark.simulated_cuda


@pytest.fixture(params=range(6))
def gpu(request):
    with simulated(request.param) as device:
        yield device


def test_a_slot_may_be_overwritten_as_soon_as_it_is_released(run_dir, gpu):
    parts = Parts(run_dir, device="cuda")
    trainer, rows = parts.trainer(), parts.channels.ingress[0].slots.array()[0]
    rows[:], added, events = 7, [], []
    SlotUploader("cuda:0").take(
        rows, added.append, lambda: events.append(torch.cuda.current_stream().record_event())
    )
    events[0].synchronize()
    rows[:] = 9
    assert (added[0] == 7).all()
    trainer.close()


def test_the_run_before_a_capture_follows_the_callers_work(gpu):
    values = torch.zeros(1, device="cuda")
    values.fill_(2)
    replay = capture(lambda: values.mul_(3))
    assert values.item() == 6 and replay().item() == 18


def test_published_weights_are_whole(run_dir, gpu):
    parts = Parts(run_dir, device="cuda")
    trainer, reader = parts.trainer(), WeightReader(parts.channels.weights)
    weights = np.zeros(parts.plan.sizes.policy_size, np.float32)
    while reader.read(weights) is None:
        trainer.step()
    policy = parts.plan.algorithm.policy_weights(trainer._learner.updater.state)
    assert weights.tolist() == torch.cat([w.flatten() for w in policy.values()]).tolist()
    trainer.close()


def test_every_slot_in_a_checkpoint_has_been_freed(run_dir, gpu):
    parts = Parts(run_dir, device="cuda")
    trainer = parts.trainer()
    exhaust(trainer)
    exhaust(*parts.collectors())
    trainer.step()
    trainer._saver.save().result()
    assert parts.channels.ingress[0].counts().rows_released == 16
    trainer.close()
