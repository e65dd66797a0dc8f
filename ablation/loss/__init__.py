"""The objective, what it is applied to, and how it meets a kernel."""
