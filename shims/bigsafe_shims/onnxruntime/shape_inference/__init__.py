"""Derives every tensor's shape from the shapes of the feeds."""
