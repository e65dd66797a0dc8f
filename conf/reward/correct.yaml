correct: 1.0
