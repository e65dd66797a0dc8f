"""Verifiers that decide whether a completion answers a problem."""
