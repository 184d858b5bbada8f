# Constrained SAC: as fast as a mean cost of 0.25 a step allows. `env/cost` shows what it spends.
env:
  factory: slipring.envs.small_tasks:Cruise
algo:
  name: sac
  batch_size: 128
  hidden_sizes: [64, 64]
  gamma: 0.9
  tau: 0.05
  initial_temperature: 0.1
  cost_budget: 0.25
training:
  total_steps: 40_000
