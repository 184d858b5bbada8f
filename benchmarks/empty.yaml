# Sets nothing, so that a benchmark's overrides are the whole config.
env:
