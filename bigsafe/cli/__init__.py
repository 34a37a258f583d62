"""The command line. Each subcommand is a module, which is imported only when it is run."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

_COMMAND_HELP = {
    "demo": "show real wrong results, and the guarded ones",
    "status": "show what is guarded in this environment",
    "run": "guard a program and its Python subprocesses",
    "check": "find the hazards in an ONNX model without running it",
    "probe": "measure which ops fail on this machine",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = ArgumentParser("bigsafe")
    parser.description = "Guards array runtimes against 32-bit index overflow."
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, help_text in _COMMAND_HELP.items():
        subparsers.add_parser(name, help=help_text)
    command = parser.parse_args(argv[:1]).command
    module = import_module(f"bigsafe.cli.{command}")
    return int(module.run_command(subparsers.choices[command], argv[1:]))
