"""A study's stored files, and one picture of them."""
