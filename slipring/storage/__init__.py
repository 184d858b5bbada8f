"""What a run keeps on disk: its directory, checkpoints and their migrations, and loading them."""
