# SAC on HalfCheetah. Needs the `mujoco` extra.
env:
  id: HalfCheetah-v5
algo:
  name: sac
  num_envs: 16
  batch_size: 256
  updates_per_step: 2
  learning_starts: 5000
  learning_rate: 1.0e-3
training:
  total_steps: 400_000
