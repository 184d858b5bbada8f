# TD3 on HalfCheetah. Needs the `mujoco` extra.
env:
  id: HalfCheetah-v5
algo:
  name: td3
  num_envs: 16
  updates_per_step: 2
  learning_starts: 10_000
  tau: 0.02
  normalize_observations: true
  exploration_noise: [0.05, 0.25]
training:
  total_steps: 500_000
