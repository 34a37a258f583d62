"""Reads a model's graph, and its initializers on demand."""
