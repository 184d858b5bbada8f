"""The replay, pacing, and the compiled update."""
