"""Trains a real mjlab task, and compares every stored row with what the simulator itself gave."""

import argparse
import tempfile
from pathlib import Path

import torch

import slipring
from slipring.envs.simulators import TensorSimulator

GROUP = "critic"


def make(num_envs, device, task, auto_reset, record):
    """Episodes last a second. On closing, the simulator's own steps are saved as `record`."""
    import mjlab.tasks  # noqa: F401
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    class Recorded(ManagerBasedRlEnv):
        def reset(self, *, env_ids=None, **keywords):
            result = super().reset(env_ids=env_ids, **keywords)
            if env_ids is None:
                self.state, self.steps = result[0][GROUP].clone(), []
            else:
                self.state[env_ids] = result[0][GROUP][env_ids]
            return result

        def step(self, action):
            observations, *signals, _ = result = super().step(action)
            restarted = self.episode_length_buf == 0
            values = (self.state, action, observations[GROUP], *signals, restarted)
            self.steps.append([value.to("cpu", copy=True) for value in values])
            self.state = observations[GROUP].clone()
            return result

        def close(self):
            torch.save([torch.cat(column) for column in zip(*self.steps, strict=True)], record)
            super().close()

    cfg = load_env_cfg(task)
    cfg.scene.num_envs, cfg.auto_reset, cfg.episode_length_s = num_envs, auto_reset, 1.0
    return TensorSimulator(Recorded(cfg, device=device))


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--task", default="Mjlab-Velocity-Flat-Unitree-Go1")
    options.add_argument("--device", default="cpu")
    options.add_argument("--auto-reset", action="store_true")
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        record = str(Path(folder, "steps.pt"))
        kwargs = {"task": arguments.task, "auto_reset": arguments.auto_reset, "record": record}
        env = {"factory": "benchmarks.mjlab_check:make", "backend": "tensor", "kwargs": kwargs}
        algo = {"num_envs": 16, "actor_obs_groups": "actor", "critic_obs_groups": GROUP}
        algo["name"] = "sac"
        training = {"total_steps": 4800, "num_collectors": 1, "run_dir": f"{folder}/run"}
        tree = {"env": env | {"device": arguments.device}, "algo": algo, "training": training}
        summary = slipring.launch(tree)
        rows, steps = slipring.load_replay(summary["run_dir"]), torch.load(record)

    # A simulator that has reset itself shows no last observation, so a time-out gives no row.
    *_, terminated, timed_out, restarted = steps
    kept = terminated | ~restarted
    state, action, following, reward, done, cut, unseen = (column[kept] for column in steps)
    ours = rows.state[GROUP], rows.action, rows.next_state[GROUP][~unseen], rows.reward
    torch.testing.assert_close(ours, (state, action, following[~unseen], reward), atol=0, rtol=0)
    torch.testing.assert_close((rows.done, rows.truncated), (done, cut & ~done))
    print(
        f"{len(rows):,} rows agree, with {terminated.sum()} terminations and {timed_out.sum()} "
        f"time-outs; {summary['rows_skipped']} steps were skipped"
    )


if __name__ == "__main__":
    main()
