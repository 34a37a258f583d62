"""`bigsafe run` prepends this directory to PYTHONPATH, so each interpreter imports this module."""

import os
import sys


def _install_guards() -> None:
    try:
        import bigsafe  # noqa: F401
    except Exception as error:
        print(f"bigsafe run: {sys.executable} is NOT guarded: {error!r}", file=sys.stderr)

    # This module shadows any other sitecustomize, which must still run.
    startup_directory, this_module = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != startup_directory]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


_install_guards()
