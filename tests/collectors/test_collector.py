import numpy as np
import pytest

from slipring.ipc.ingress import IngressReader
from slipring.ipc.records import EpisodeTotals
from slipring.ipc.weight_board import WeightWriter
from tests import counting
from tests.parts import Parts, exhaust


def publish_constant(parts, action, version):
    """All weights zero but the last bias: a mean that gives `action`, and almost no spread."""
    board = WeightWriter(parts.channels.weights)
    board.draft()[:] = 0
    board.draft()[-4:] = [np.arctanh(action)] * 2 + [-20] * 2
    board.publish(version)
    parts.channels.use_policy.array()[:] = 1


def test_one_group_steps_while_another_is_being_served(run_dir, monkeypatch):
    parts = Parts(run_dir, inference_slot_capacity=2)
    (collector,), server, pending = parts.collectors(), parts.server(), []
    original = counting.Counting.step

    def step(env, action):
        pending.append(parts.channels.inference.in_flight(0))
        return original(env, action)

    monkeypatch.setattr(counting.Counting, "step", step)
    publish_constant(parts, 0.0, 0)
    parts.channels.credit.array()[:] = 8
    exhaust(collector)
    assert (collector.waiting_on, parts.channels.inference.in_flight(0)) == ("inference", 2)
    server.step()
    exhaust(collector)
    # The second group stepped with the first one's next request already out.
    assert pending == [0, 0, 1, 1]


def test_one_pass_serves_all_collectors_and_each_switches_at_its_next_request(run_dir):
    parts = Parts(run_dir, num_collectors=3, num_envs=7, replay_ingress_depth=16)
    collectors, server, channels = parts.collectors(), parts.server(), parts.channels
    readers = list(map(IngressReader, channels.ingress, channels.collector_bells))
    for version, action in ((3, 0.5), (9, -0.25)):
        publish_constant(parts, action, version)
        channels.credit.array()[:] += [3, 2, 2]
        exhaust(*collectors)
        assert server.step() and server.stats()["counts"] == {"batches": 1, "rows": 7}
        exhaust(*collectors)
        for reader in readers:
            slot = reader.peek()
            assert slot.version == version and len(slot.rows) >= 2
            assert parts.plan.schema.views(slot.rows)["action"] == pytest.approx(action)
            reader.release(slot)


def test_a_full_ingress_blocks_the_collector(run_dir):
    parts = Parts(run_dir, replay_ingress_depth=2, replay_ingress_slot_rows=3)
    (collector,) = parts.collectors()
    parts.channels.credit.array()[:] = 1000
    exhaust(collector)
    counts = parts.channels.ingress[0].counts()
    assert (collector.waiting_on, counts.steps_taken, counts.rows_published) == ("ingress", 8, 6)


def test_only_the_actors_groups_cross_the_inference_ring(run_dir):
    keys = {"actor_obs_groups": ["robot.qpos"], "critic_obs_groups": ["robot", "pixels"]}
    parts = Parts(run_dir, "tasks:Ramp", **keys)
    parts.channels.credit.array()[:] = parts.channels.use_policy.array()[:] = 1
    exhaust(*parts.collectors())
    requests = parts.channels.inference.requests.array().view(np.float32)
    assert requests.shape == (4, 2 + 1) and requests[:, :2] == pytest.approx(0.1)
    assert len(set(requests[:, 2])) == 4, "each environment has its own noise"


def test_episodes_are_reported_every_interval(run_dir):
    parts = Parts(run_dir, "tasks:Echo", {"constant": 2, "limit": 2}, collector_metrics_interval=3)
    parts.channels.credit.array()[:] = 16
    exhaust(*parts.collectors())
    totals = {"episodes": 4, "return_sum": 16, "length_sum": 8, "reward_sum": 24, "steps": 12}
    assert parts.records == [EpisodeTotals(**totals)]
