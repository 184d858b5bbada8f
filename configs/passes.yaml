# The compiler task of examples/passes. Run it from the checkout, with the `llvm` extra.
env:
  factory: examples.passes.task:make
algo:
  name: dqn
  num_envs: 16
  updates_per_step: 4
  batch_size: 128
  hidden_sizes: [128, 128]
  learning_rate: 5.0e-4
  gamma: 1.0
  tau: 0.02
  epsilon_steps: 30_000
training:
  total_steps: 60_000
