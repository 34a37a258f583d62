import os
from argparse import REMAINDER, ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from bigsafe import settings

_STARTUP_DIRECTORY = Path(__file__).parents[1] / "startup"


def run_command(parser: ArgumentParser, argv: Sequence[str]) -> int:
    for name in settings.Settings._fields:
        parser.add_argument(f"--{name}", help=f"sets {settings.get_variable_name(name)}")
    parser.add_argument("program", nargs=REMAINDER, metavar="COMMAND...")
    options = vars(parser.parse_args(argv))
    program = options.pop("program")
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        parser.error("name a command, as in: bigsafe run python server.py")
    overrides = {name: value for name, value in options.items() if value is not None}
    try:
        settings.update_process_settings(**overrides)
    except ValueError as error:
        parser.error(str(error).removeprefix("bigsafe: "))
    paths = str(_STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")
    environment = {settings.get_variable_name(name): value for name, value in overrides.items()}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    try:
        os.execvpe(program[0], program, os.environ | environment)
    except (OSError, ValueError) as error:
        # str() of an OSError names only the last directory of PATH that was tried.
        cause = getattr(error, "strerror", error)
        parser.exit(127, f"bigsafe run: cannot start {program[0]!r}: {cause}\n")
