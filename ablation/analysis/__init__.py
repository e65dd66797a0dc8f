"""What a study found, and what it should run next: pure functions of its stored records."""
