"""The error that a refused call raises."""

from bigsafe.eventlog import Event


class IndexOverflowError(OverflowError):
    """A call is too large for a kernel's index arithmetic. It holds shapes, never a tensor."""

    __module__ = "bigsafe"

    def __init__(self, message: str, event: Event | None = None) -> None:
        super().__init__(message)
        self.event = event
