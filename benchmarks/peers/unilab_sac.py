"""UniLab's SAC runner on `benchmarks.tasks.sliders`, on a GPU. Prints its steps a second.

python -m benchmarks.peers.unilab_sac ITERATIONS

Its defaults are the large-batch recipe, but that it cannot normalise observations in a CUDA graph.
"""

import sys
import tempfile
from types import SimpleNamespace

import torch

from benchmarks.tasks import sliders


class Env:
    """A component environment under UniLab's contract."""

    cfg = SimpleNamespace(max_episode_seconds=50.0, ctrl_dt=0.05)
    play_capabilities = SimpleNamespace(supports_physics_state_playback=False)
    state, produces_completion_receipts = None, False

    def __init__(self, num_envs, overrides=None):
        self._env, self.num_envs, self.device = (
            sliders(num_envs, "cuda:0"),
            num_envs,
            torch.device("cuda:0"),
        )
        self._env.compile()
        self.observation_space, self.action_space = (
            self._env.single_observation_space,
            self._env.single_action_space,
        )
        self.obs_groups_spec = {"obs": self.observation_space.shape[0]}

    def _enter(self, observation, reward, terminated, truncated, info):
        last = {"obs": info["final_obs"]} if "final_obs" in info else None
        flags = {"terminated": terminated, "truncated": truncated}
        self.state = SimpleNamespace(
            obs={"obs": observation}, reward=reward, **flags, info={}, final_observation=last
        )
        return self.state

    def init_state(self):
        never = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        return self._enter(self._env.reset(seed=0)[0], never.float(), never, never, {})

    def reset(self, env_ids=None):
        return self.init_state().obs, {}

    def step(self, actions):
        return self._enter(*self._env.step(actions))

    def set_nan_guard(self, guard):
        pass

    def close(self):
        self._env.close()


def main():
    from unilab.rl.algos.sac.learner import SACLearner
    from unilab.rl.runtime.offpolicy.double_buffer_runner import DoubleBufferOffPolicyRunner
    from unilab.rl.runtime.placement import InferencePlacement, InferenceTransport

    gpu = "cuda:0"
    runner = DoubleBufferOffPolicyRunner(
        learner=SACLearner(17, 6, 17, gpu, use_amp=True, use_compile=True),
        env_name="sliders",
        algo_type="sac",
        env_factory=Env,
        learning_starts=10,
        updates_per_step=4,
        device=gpu,
        inference_placement=InferencePlacement(
            mode=InferenceTransport.CUDA,
            env_device=gpu,
            ring_device=gpu,
            learner_device=gpu,
            collector_tensor_native=True,
            staging_policy="cuda_no_host_boundary",
        ),
    )
    with tempfile.TemporaryDirectory() as folder:
        runner.learn(int(sys.argv[1]), save_interval=10**9, log_dir=folder)
    runner.close()
    print(f"steps_per_second {runner.last_run_summary['tail_env_steps_per_sec']:,.0f}")


if __name__ == "__main__":
    main()
