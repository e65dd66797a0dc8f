"""Starts the jobs that are due, on this machine or on Slurm, and watches over them."""
