"""The `ablate` command: the only code that knows Hydra."""
