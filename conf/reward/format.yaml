format: 0.1
