# SAC on Hopper, on MuJoCo's batch stepper. Needs the `mujoco` extra.
env:
  id: Hopper-v5
  backend: mujoco
algo:
  name: sac
  num_envs: 16
  updates_per_step: 2
  learning_starts: 5000
training:
  total_steps: 400_000
