"""Recurrent policies: the layer, sequences from the replay, and a task that needs them."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slipring import launch, load_policy, load_replay
from slipring.algorithms.recurrence import SERIAL
from slipring.configs import AlgoConfig
from slipring.data.fields import SERIAL_BITS, standard_fields
from slipring.data.schema import RowSchema
from slipring.envs.small_tasks import Cue
from slipring.learner.replay import WHOLE, Replay
from slipring.learner.sequences import SequenceSampler
from slipring.policies.memory import RecurrentLayer
from slipring.storage import checkpoints
from slipring.tools.evaluate_run import evaluate
from slipring.tools.export import export
from tests.algorithms.references import LAYOUT, random_batch, start
from tests.runs import config


@pytest.mark.parametrize(("kind", "theirs"), [("gru", torch.nn.GRU), ("lstm", torch.nn.LSTM)])
def test_the_layer_equals_torchs(kind, theirs):
    layer, theirs = RecurrentLayer(AlgoConfig(memory=kind, memory_size=4), LAYOUT), theirs(3, 4)
    weights, x = layer.initial(torch.Generator()), torch.randn(2, 6, 3)
    for side, name in (("ih", "memory.0"), ("hh", "memory.recurrent")):
        getattr(theirs, f"weight_{side}_l0").data = weights[f"{name}.weight"].T.contiguous()
        getattr(theirs, f"bias_{side}_l0").data = weights[f"{name}.bias"].flatten()
    stored, never = torch.zeros(2, 6, layer.carry_size), torch.zeros(2, 6, dtype=torch.bool)
    ours = layer.output(layer.unroll(weights, x.flatten(0, 1), stored, never))
    torch.testing.assert_close(ours.view(2, 6, 4), theirs(x.transpose(0, 1))[0].transpose(0, 1))


@pytest.mark.parametrize("burn_in", [0, 3])
def test_a_sequence_remembers_only_what_it_follows_from(burn_in):
    keys = {"memory": "lstm", "memory_size": 4, "sequence_length": 8 - burn_in, "burn_in": burn_in}
    sac, state = start(name="sac", **keys)
    serial, stored = torch.randint(1, 3, (32,)).cumsum(0), torch.randn(32, 8)
    batch, layer = random_batch(extras={"serial": serial, "carry": stored}), sac.recurrent
    carry, now, following = None, [], []
    for row in range(32):
        if row % 8 == 0 or serial[row] != serial[row - 1] + 1:
            carry = stored[row : row + 1]
        carry = layer.step(state, batch.state[row : row + 1, 2:], carry)
        if row % 8 >= burn_in:
            now.append(carry[:, :4])
            following.append(layer.step(state, batch.next_state[row : row + 1, 2:], carry)[:, :4])
    recalled = sac.recall(state, batch)
    torch.testing.assert_close(recalled.state.memory, torch.cat(now))
    torch.testing.assert_close(recalled.next_state.memory, torch.cat(following))
    assert recalled.reward.equal(batch.reward.view(4, 8)[:, burn_in:].flatten())


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=9), min_size=1, max_size=9), st.integers(1, 30)
)
def test_a_drawn_sequence_is_one_environments_latest_rows_in_order(slots, capacity):
    schema = RowSchema(layout=LAYOUT, action_size=1, fields=(*standard_fields(["state"]), SERIAL))
    replay = Replay(capacity, schema.nbytes + -schema.nbytes % 8, "cpu")
    sampler, written = SequenceSampler(replay, schema, 16, WHOLE, "cpu"), []
    for envs in [[0], *slots]:
        rows = torch.zeros(len(envs), replay.row_bytes, dtype=torch.uint8)
        written += [(env << SERIAL_BITS) + len(written) + i for i, env in enumerate(envs)]
        schema.columns["serial"].view(rows)[:] = torch.tensor(written[len(written) - len(envs) :])
        replay.add(rows)
        sampler.added(rows)
    sampler.sample(0, torch.Generator(), batch := rows.new_zeros(16 * 4, replay.row_bytes))
    for drawn in schema.columns["serial"].view(batch).reshape(16, 4).tolist():
        own = [s for s in written[-capacity:] if s >> SERIAL_BITS == drawn[-1] >> SERIAL_BITS]
        assert drawn == ([own[0]] * 4 + own[: own.index(drawn[-1]) + 1])[-4:]


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_serials_and_carries_break_exactly_at_episodes_also_over_a_resume(run_dir, mode):
    keys = {"memory": "gru", "sequence_length": 4, "learning_starts": 0, "mode": "serial"}
    tree = config(run_dir, "counting:vector", {"mode": mode}, name="td3", total_steps=60, **keys)
    launch(tree)
    before = next(checkpoints.readable(run_dir)).state()["memory.recurrent.weight"]
    launch(run_dir, ["training.total_steps=120"], resume=True)
    assert not before.equal(next(checkpoints.readable(run_dir)).state()["memory.recurrent.weight"])
    batch = load_replay(run_dir)
    ids, serial = batch.state["id"], batch.extras["serial"]
    follows = (ids[:, None] + torch.tensor([0, 0, 1]) == ids).all(2)
    assert follows.equal(serial[:, None] + 1 == serial)
    assert batch.extras["carry"].any(1).equal(ids[:, 2] > 0)


CUE = {
    "ppo": {"rollout_steps": 32, "num_envs": 8, "epochs": 4, "total_steps": 6000},
    "dqn": {"batch_size": 64, "burn_in": 2, "total_steps": 1500, "epsilon_steps": 800, "tau": 0.1},
}


@pytest.mark.parametrize("name", CUE)
def test_a_delayed_cue_is_learned_and_the_exported_file_earns_the_same(run_dir, name):
    keys = {"memory": "gru", "memory_size": 16, "sequence_length": 4, "learning_rate": 0.01}
    launch(config(run_dir, Cue, {"delay": 2}, name=name, mode="serial", **keys | CUE[name]))
    assert evaluate(run_dir, episodes=20)["returns"] == [1] * 20
    export(run_dir, path := run_dir / "policy.onnx")
    session, policy, env = onnxruntime.InferenceSession(path), load_policy(run_dir), Cue(2)
    for seed in range(6):
        (x, _), carry, over = env.reset(seed=seed), np.zeros((1, 16), np.float32), False
        policy.reset()
        while not over:
            action, carry = session.run(None, {"obs": x[None], "state_in": carry})
            assert action == policy(x[None])
            x, reward, over, *_ = env.step(action[0])
        assert reward == 1
