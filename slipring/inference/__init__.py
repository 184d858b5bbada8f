"""The batching policy server, and the collector's client for it."""
