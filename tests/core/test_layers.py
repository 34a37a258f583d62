"""The core imports no shim, and a shim imports no other shim."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]


def list_shim_imports(path):
    """A shim reaches its own modules by relative imports, so these name other packages."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name for name in names if name.startswith("bigsafe_shims")}


def test_core_imports_no_shim():
    importers = {path for path in ROOT.glob("bigsafe/**/*.py") if list_shim_imports(path)}
    assert {path.parent.name for path in importers} == {"cli", "probe"}


def test_shims_share_only_the_dynamo_helper():
    imports = set().union(*map(list_shim_imports, ROOT.glob("shims/**/*.py")))
    assert imports == {"bigsafe_shims.dynamo"}
