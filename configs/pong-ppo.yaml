# PPO on Pong's frames, with the usual Atari settings. Needs the `envpool` extra, and wants a GPU.
env:
  id: Pong-v5
  backend: envpool
algo:
  name: ppo
  num_envs: 8
  rollout_steps: 128
  epochs: 4
  minibatches: 4
  hidden_sizes: [512]
  learning_rate: 2.5e-4
  lr_schedule: linear
  clip_range: 0.1
  entropy_weight: 0.01
  max_grad_norm: 0.5
training:
  total_steps: 10_000_000
