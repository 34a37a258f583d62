"""Chooses and runs the repair of an oversized run."""
