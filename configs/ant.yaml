# SAC on Ant, on MuJoCo's batch stepper. Needs the `mujoco` extra.
env:
  id: Ant-v5
  backend: mujoco
  # The contact forces are three quarters of the observation, and walking does not need them.
  kwargs: {include_cfrc_ext_in_observation: false}
algo:
  name: sac
  num_envs: 16
  updates_per_step: 2
  actor_interval: 2
  learning_starts: 5000
  n_step: 3
  tau: 0.02
  initial_temperature: 0.1
  normalize_observations: true
training:
  total_steps: 600_000
