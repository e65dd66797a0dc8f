"""Hydra's config groups, installed as `ablation.conf`."""
