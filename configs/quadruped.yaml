# The robot of examples/quadruped. Run it from the checkout, with the `mujoco` extra.
env:
  factory: examples.quadruped.task:make
algo:
  name: sac
  num_envs: 64
  updates_per_step: 8
  actor_interval: 2
  learning_starts: 5000
  hidden_sizes: [128, 128]
  actor_obs_groups: [up, gyro, joints, action, command]
  critic_obs_groups: [up, gyro, joints, action, command, velocity, height]
  normalize_observations: true
  gamma: 0.95
  tau: 0.02
  initial_temperature: 0.02
training:
  total_steps: 800_000
