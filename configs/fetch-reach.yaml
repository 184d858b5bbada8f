# SAC with hindsight replay. Needs gymnasium-robotics, which runs on MuJoCo 3.3.
env:
  id: gymnasium_robotics:FetchReach-v4
algo:
  name: sac
  her_goals: 4
  hidden_sizes: [64, 64]
  normalize_observations: true
  gamma: 0.95
  tau: 0.02
  initial_temperature: 0.1
training:
  total_steps: 20_000
  best_by: success_rate
