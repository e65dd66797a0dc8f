"""Planning and running a two-stage study under one budget."""
