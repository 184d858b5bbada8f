"""Planning, starting, watching and saving a run."""
