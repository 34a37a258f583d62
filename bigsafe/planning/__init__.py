"""A shape-only model of a call, its limits and its chunks."""
