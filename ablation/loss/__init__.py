"""What an objective is applied to, and how its terms reach a kernel."""
