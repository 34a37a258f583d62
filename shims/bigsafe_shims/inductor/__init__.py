"""The shim for the code that `torch.compile` generates."""
