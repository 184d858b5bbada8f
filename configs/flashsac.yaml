# FlashSAC as its authors run it on simulated robots, which wants a GPU. Needs the `mujoco` extra as
# it stands.
env:
  id: HalfCheetah-v5
  backend: mujoco
algo:
  name: flashsac
  num_envs: 1024
  batch_size: 2048
  updates_per_step: 2
  n_step: 3
  learning_starts: 100_000
  replay_capacity: 10_000_000
training:
  total_steps: 50_000_000
