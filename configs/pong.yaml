# DQN on Pong's frames. Needs the `envpool` extra, and 8 GiB for the replay.
env:
  id: Pong-v5
  backend: envpool
algo:
  name: dqn
  num_envs: 16
  updates_per_step: 4
  batch_size: 32
  learning_starts: 10_000
  hidden_sizes: [256]
  learning_rate: 3e-4
  max_grad_norm: 10
  n_step: 5
  tau: 0.005
  epsilon: 0.01
  epsilon_steps: 50_000
training:
  total_steps: 1e6
