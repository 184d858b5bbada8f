# Bootstrapped DQN on a chain that needs deep exploration. The best return is 10.
env:
  factory: slipring.envs.small_tasks:Chain
algo:
  name: dqn
  updates_per_step: 2
  batch_size: 64
  learning_starts: 200
  hidden_sizes: [32]
  learning_rate: 3.0e-3
  gamma: 0.97
  tau: 0.05
  heads: 10
  prior_scale: 5
  epsilon: 0
  epsilon_steps: 0
training:
  total_steps: 60_000
