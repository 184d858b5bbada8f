# PPO for Gymnasium's MuJoCo tasks; set env.id for another. Needs the `mujoco` extra.
env:
  id: HalfCheetah-v5
algo:
  name: ppo
  num_envs: 64
  rollout_steps: 64
  epochs: 5
  minibatches: 8
  hidden_sizes: [128, 128]
  activation: tanh
  initial_std: 0.6
training:
  total_steps: 1e6
