"""Intervals, ratios, the odds of contrast, and named random streams. None of it needs torch."""
