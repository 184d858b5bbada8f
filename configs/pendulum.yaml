# SAC on Pendulum, until the last 10 episodes average above -200.
env:
  id: Pendulum-v1
algo:
  name: sac
  num_envs: 8
  batch_size: 256
  updates_per_step: 4
  learning_starts: 1000
  learning_rate: 1.0e-3
training:
  total_steps: 20_000
  stop_at_return: -200
