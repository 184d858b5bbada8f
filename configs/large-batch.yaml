# Large-batch SAC, for thousands of environments and a GPU. Needs the `mujoco` extra as it stands.
env:
  id: HalfCheetah-v5
  backend: mujoco
algo:
  name: sac
  num_envs: 4096
  batch_size: 8192
  updates_per_step: 4
  actor_interval: 4
  learning_starts: 40_960
  replay_capacity: 4_194_304
  hidden_sizes: [512, 256, 128]
  critic_hidden_sizes: [768, 384, 192]
  layer_norm: true
  activation: silu
  normalize_observations: true
  atoms: 101
  # It must hold reward_scale * reward / (1 - gamma). HalfCheetah pays up to 12 a step.
  value_range: [-20, 20]
  reward_scale: 0.05
  learning_rate: 3.0e-4
  adam_betas: [0.9, 0.95]
  weight_decay: 0.001
  gamma: 0.97
  tau: 0.125
  initial_temperature: 0.005
training:
  total_steps: 50_000_000
