# DQN on Pong's frames from ale-py. Needs the `atari` extra, and 8 GiB for the replay.
env:
  id: ale_py:ALE/Pong-v5
  kwargs: {frameskip: 1, repeat_action_probability: 0}
  wrappers:
    - gymnasium.wrappers:AtariPreprocessing
    - gymnasium.wrappers:FrameStackObservation: {stack_size: 4}
algo:
  name: dqn
  num_envs: 16
  updates_per_step: 4
  batch_size: 32
  learning_starts: 10_000
  hidden_sizes: [256]
  learning_rate: 3e-4
  max_grad_norm: 10
  n_step: 5
  tau: 0.005
  epsilon: 0.01
  epsilon_steps: 50_000
training:
  total_steps: 1e6
