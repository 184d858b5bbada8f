# SAC on EnvPool's HalfCheetah, set for a good return in little time. Needs the `envpool` extra.
env:
  id: HalfCheetah-v5
  backend: envpool
algo:
  name: sac
  num_envs: 16
  updates_per_step: 2
  actor_interval: 2
  learning_starts: 5000
  tau: 0.02
  initial_temperature: 0.1
  normalize_observations: true
training:
  total_steps: 400_000
