"""What this machine has, and what its Python files declare, found without importing torch."""
