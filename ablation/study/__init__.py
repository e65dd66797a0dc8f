"""Planning, running and judging a two-stage study under one budget."""
