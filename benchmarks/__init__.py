"""Benchmarks, as ratios from one run. `python -m benchmarks` prints their tables."""
