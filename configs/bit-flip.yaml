# DQN with hindsight replay, on a task that pays only at its goal.
env:
  factory: slipring.envs.small_tasks:BitFlip
algo:
  name: dqn
  her_goals: 4
  num_envs: 16
  updates_per_step: 4
  hidden_sizes: [256]
  normalize_observations: true
  gamma: 0.9
  tau: 0.05
training:
  total_steps: 60_000
  best_by: success_rate
