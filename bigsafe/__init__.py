"""Guards array runtimes against 32-bit index overflow. Importing this installs the guards.

PYTEST_DONT_REWRITE, or pytest would warn when this is imported before it.
"""

from bigsafe import evidence  # noqa: F401  A bad BIGSAFE_EVIDENCE fails here, not in some call.
from bigsafe.errors import IndexOverflowError
from bigsafe.eventlog import Event, events, on_event
from bigsafe.guard_status import GuardStatus, Status, status
from bigsafe.instrumentation import configure, override

__all__ = [
    "Event",
    "GuardStatus",
    "IndexOverflowError",
    "Status",
    "configure",
    "events",
    "on_event",
    "override",
    "status",
]

configure()
