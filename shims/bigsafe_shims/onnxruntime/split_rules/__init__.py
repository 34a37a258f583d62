"""The axes along which each op may be split."""
