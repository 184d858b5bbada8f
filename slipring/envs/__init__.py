"""From an `env` config to environments. Imports torch only for those that use tensors."""
