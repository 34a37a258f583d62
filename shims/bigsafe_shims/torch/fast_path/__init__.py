"""Cheap size bounds and cache keys for calls within the limits."""
