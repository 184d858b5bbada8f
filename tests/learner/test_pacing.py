import pathlib
import tempfile

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from slipring.ipc.pacing import LEAD
from tests.parts import Parts


@settings(max_examples=25, phases=[Phase.generate])
@given(
    collectors=st.integers(1, 4),
    learning_starts=st.integers(0, 50),
    updates_per_step=st.integers(1, 2),
    slots=st.fixed_dictionaries(
        {
            "inference_slot_capacity": st.integers(1, 3),
            "replay_ingress_depth": st.integers(1, 4),
            "replay_ingress_slot_rows": st.integers(1, 40),
        }
    ),
    speeds=st.lists(st.sampled_from([1, 20]), min_size=6, max_size=6),
    random=st.randoms(use_true_random=True),
)
def test_updates_and_steps_stay_within_the_slack_under_any_schedule(
    collectors, learning_starts, updates_per_step, slots, speeds, random
):
    keys = {"learning_starts": learning_starts, "updates_per_step": updates_per_step, **slots}
    with tempfile.TemporaryDirectory() as folder:
        parts = Parts(pathlib.Path(folder), num_collectors=collectors, num_envs=5, **keys)
        trainer = parts.trainer()
        workers = [trainer, parts.server(), *parts.collectors()]
        for _ in range(100_000):
            random.choices(workers, speeds[: len(workers)])[0].step()
            steps = sum(ring.counts().steps_taken for ring in parts.channels.ingress)
            updates = trainer._learner.progress.updates
            due = max(0, updates_per_step * (steps - learning_starts) / 5)
            slack = (2 * LEAD + 1) * updates_per_step
            assert due - slack <= updates <= due
            published = parts.channels.weights.versions.array().max()
            assert updates - published <= slack
            if trainer.state == "done":
                break
    assert trainer.state == "done" and 200 <= steps < 205
    assert updates == updates_per_step * (200 - learning_starts) // 5
