"""Finds 32-bit index arithmetic that can overflow in a hand-written kernel, in any language."""
