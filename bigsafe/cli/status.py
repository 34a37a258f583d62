from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from bigsafe import guard_status


def run_command(parser: ArgumentParser, argv: Sequence[str]) -> int:
    parser.parse_args(argv)
    for spec in guard_status.GUARD_SPECS.values():
        with suppress(ImportError, OSError, RuntimeError):  # Some need a driver to import.
            import_module(spec.trigger)
    print(status := guard_status.status())
    return any(guard.state == "failed" for guard in status.guards.values())
