"""Networks, observation normalisation and the mapping to an environment's actions."""
