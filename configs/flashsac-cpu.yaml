# FlashSAC cut down for a CPU: one narrow block in each network. Needs the `mujoco` extra.
env:
  id: Walker2d-v5
algo:
  name: flashsac
  num_envs: 16
  batch_size: 128
  updates_per_step: 2
  n_step: 3
  learning_starts: 5000
  hidden_sizes: [48]
  critic_hidden_sizes: [64]
  learning_rate: 1.0e-3
  tau: 0.02
training:
  total_steps: 500_000
