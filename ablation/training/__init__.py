"""The training loop, its updates and its checkpoints."""
