"""Buffers, auxiliary sessions, and running one chunk."""
