# DQN on Taxi, which says in info["action_mask"] what is available. The best mean return is near 8.
# This version of the task needs Gymnasium 1.3.
env:
  id: Taxi-v4
algo:
  name: dqn
  num_envs: 16
  updates_per_step: 2
  batch_size: 128
  hidden_sizes: [64, 64]
  gamma: 0.95
  tau: 0.05
  epsilon: 0.0
  epsilon_steps: 60_000
training:
  total_steps: 120_000
