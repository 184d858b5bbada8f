# DQN on Acrobot, until the last 10 episodes average above -100.
env:
  id: Acrobot-v1
algo:
  name: dqn
  updates_per_step: 2
  batch_size: 128
  hidden_sizes: [128, 128]
  n_step: 3
  tau: 0.02
  epsilon: 0.02
  normalize_observations: true
training:
  total_steps: 200_000
  stop_at_return: -100
