"""Text as a terminal shows it and as a command line gives it."""
