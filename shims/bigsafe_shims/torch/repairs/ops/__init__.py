"""Repairs for calls that have no batch to split, one module for each op family."""
