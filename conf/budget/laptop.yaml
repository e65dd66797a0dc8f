hours: 0.25
