"""`bigsafe probe`: measures which ops fail on this machine. It needs torch."""
