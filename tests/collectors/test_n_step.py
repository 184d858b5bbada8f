import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipring.algorithms.sac import Sac
from slipring.collectors.n_step import NStepWindows
from slipring.data.arrays import HOST
from slipring.data.fields import standard_fields
from slipring.data.layout import ObservationLayout, pack_columns
from slipring.data.schema import RowSchema
from slipring.envs.groups.protocol import Step
from slipring.envs.seeds import Seeds
from slipring.inference.client import Decision

LAYOUT = ObservationLayout(leaves=pack_columns({(): ((), "int32")}), actor=(0,), critic=(0,))
SCHEMA = RowSchema(layout=LAYOUT, action_size=1, fields=standard_fields(Sac.fields))
EVENT = st.sampled_from(["on"] * 4 + ["terminated", "truncated", "both", "blind"])


def packed(values):
    return np.int32(values)[:, None].view(np.uint8)


def brute_force(events, n_step, gamma):
    """One environment's rows. Step t goes from state t to t + 1, or to -t - 1 if it ends."""
    for start, first in enumerate(events):
        if first == "blind":
            continue
        total, end, ending = 0.0, start, "on"
        while ending == "on" and end < min(len(events), start + n_step):
            if (ending := events[end]) != "blind":
                total += gamma ** (end - start) * (end + 1)
                end += 1
        following = end if ending in ("on", "blind") else -end
        flags = ending in ("terminated", "both"), ending in ("truncated", "blind")
        yield start, following, pytest.approx(total, rel=1e-6), *flags, end - start


@given(st.lists(st.tuples(EVENT, EVENT), max_size=25), st.integers(1, 6), st.floats(0.1, 1))
def test_rows_equal_a_brute_force_computation(steps, n_step, gamma):
    windows, parts = NStepWindows(SCHEMA, 2, n_step, gamma, HOST, None), []
    for t, pair in enumerate(steps):
        events = np.array(pair)
        step = Step(
            outcome=packed(np.where(events == "on", t + 1, -t - 1)),
            reward=np.full(2, t + 1.0),
            terminated=np.isin(events, ["terminated", "both"]),
            truncated=np.isin(events, ["truncated", "both", "blind"]),
            observation=packed([t + 1] * 2),
            missing_final_obs=events == "blind",
        )
        parts.append(
            windows.push(packed([t, t]), Decision(np.float32([[0], [1]]), {}, None, 0), step).copy()
        )
    rows = np.concatenate([*parts, *windows.drain(packed([len(steps)] * 2))])
    fields = SCHEMA.unpack(rows, lambda leaves: leaves[0])
    for env in range(2):
        own = fields["action"][:, 0] == env
        names = ("state", "next_state", "reward", "done", "truncated", "time_diff")
        found = list(zip(*(fields[name][own].tolist() for name in names), strict=True))
        assert found == list(brute_force([pair[env] for pair in steps], n_step, gamma))


def test_no_two_environments_runs_or_restarts_share_a_stream():
    lives = [
        Seeds(seed=seed, launch=launch, epoch=epoch, num_envs=512)
        for seed in range(4)
        for launch in range(2)
        for epoch in range(3)
    ]
    seeds = [life.for_env(index) for life in lives for index in range(512)]
    assert len(set(seeds)) == len(seeds) and max(seeds) < 2**31
    assert len({life.for_actions(index).random() for life in lives for index in range(4)}) == 96
    assert seeds[0] == Seeds(seed=0, launch=0, epoch=0, num_envs=512).for_env(0)
