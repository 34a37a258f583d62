"""Repairs of padding, pooling, interpolation and grid sampling."""
