# SAC on the pure-torch Pendulum, set to pass -200 in little time.
env:
  id: Pendulum-v1
  backend: tensor
algo:
  name: sac
  num_envs: 16
  updates_per_step: 4
  batch_size: 128
  hidden_sizes: [64, 64]
  learning_rate: 4.0e-3
  gamma: 0.97
  tau: 0.03
  n_step: 3
training:
  total_steps: 40_000
  stop_at_return: -200
