# rsl_rl's recipe for legged robots, which wants a GPU. It trains the robot of examples/quadruped,
# from the checkout; set env.factory and the observation groups for your own.
env:
  factory: examples.quadruped.task:make
algo:
  name: ppo
  num_envs: 4096
  rollout_steps: 24
  epochs: 5
  minibatches: 4
  hidden_sizes: [512, 256, 128]
  activation: elu
  actor_obs_groups: [up, gyro, joints, action, command]
  critic_obs_groups: [up, gyro, joints, action, command, velocity, height]
  learning_rate: 1.0e-3
  lr_schedule: adaptive
  entropy_weight: 0.01
  value_weight: 1
training:
  total_steps: 100_000_000
