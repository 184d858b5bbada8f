# TD3 on Pendulum, until the last 10 episodes average above -200.
env:
  id: Pendulum-v1
algo:
  name: td3
  learning_rate: 2.0e-3
  tau: 0.02
  exploration_noise: [0.05, 0.2]
training:
  total_steps: 30_000
  stop_at_return: -200
