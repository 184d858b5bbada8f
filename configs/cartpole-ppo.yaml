# PPO on CartPole, until its return passes 475.
env:
  id: CartPole-v1
algo:
  name: ppo
  num_envs: 16
  rollout_steps: 64
  hidden_sizes: [64, 64]
  activation: tanh
training:
  total_steps: 300_000
  stop_at_return: 475
