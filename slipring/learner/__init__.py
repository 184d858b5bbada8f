"""The replay, its samplers, the compiled update, and the worker that runs and saves them."""
