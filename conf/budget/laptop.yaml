hours: 0.25
steps: null
run_hours: null
contingency: 0.05
restarts: 3
watchdog_seconds: 1800
