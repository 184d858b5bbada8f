# DQN on CartPole, until the last 10 episodes average above 475.
env:
  id: CartPole-v1
algo:
  name: dqn
  updates_per_step: 2
  batch_size: 128
  hidden_sizes: [128, 128]
  n_step: 8
  gamma: 0.995
  normalize_observations: true
  tau: 0.02
  epsilon: 0.02
training:
  total_steps: 200_000
  stop_at_return: 475
