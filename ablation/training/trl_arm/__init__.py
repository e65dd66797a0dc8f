"""Stock TRL's trainer as an arm of a study."""
