"""How records are checked, written and read back."""
