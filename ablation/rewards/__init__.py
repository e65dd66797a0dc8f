"""Reads and verifies completions, and says what each earns in training."""
