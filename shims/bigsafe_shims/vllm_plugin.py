"""vLLM calls each of its general plugins in every process that it starts."""

import os


def register() -> None:
    # Installing bigsafe must not change a server.
    if os.environ.get("BIGSAFE_MODE", "").strip():
        import bigsafe  # noqa: F401
