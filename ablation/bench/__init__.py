"""Side-by-side timings of kernels, updates, rollouts and whole steps."""
