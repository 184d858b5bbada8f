# PPO with a GRU, on CartPole without its velocities.
env:
  factory: slipring.envs.small_tasks:without_velocities
  kwargs: {task: CartPole-v1}
algo:
  name: ppo
  memory: gru
  num_envs: 16
  rollout_steps: 64
  hidden_sizes: [64]
  activation: tanh
training:
  total_steps: 500_000
  stop_at_return: 475
