hours: 0.25
steps: null
