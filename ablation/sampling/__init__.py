"""Samplers that choose the problems of each step."""
