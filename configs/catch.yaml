# DQN from pixels, through the convolutional encoder. The best return is 1.
env:
  factory: slipring.envs.small_tasks:Catch
algo:
  name: dqn
  updates_per_step: 1
  batch_size: 64
  replay_capacity: 50_000
  hidden_sizes: [128]
  gamma: 0.95
  tau: 0.05
  n_step: 2
  epsilon: 0.01
  epsilon_steps: 15_000
training:
  total_steps: 40_000
