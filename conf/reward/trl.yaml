# The reward is that of `functions` alone, as in TRL.
correct: 0.0
