"""Run a real `xfer` in a Python that a test has changed, to stand for another machine or a bug."""

import ast
import os
from textwrap import dedent

from tests.support import write

# Python carries on after an error in sitecustomize, and the test would pass without its change.
_SITECUSTOMIZE = """
try:
    exec({code!r})
except Exception:
    import os, traceback
    traceback.print_exc()
    os._exit(70)
"""


class _RequireReplacedAttributes(ast.NodeTransformer):
    """Makes `module.name = ...` fail if the name is gone, instead of adding a name to no effect."""

    def visit_FunctionDef(self, node):
        return node

    def visit_Assign(self, node):
        replaced = [part for part in ast.walk(node) if isinstance(part, ast.Attribute)]
        return [*(ast.Expr(part) for part in replaced if isinstance(part.ctx, ast.Store)), node]


def environment_with(directory, code):
    """An environment in which each Python first runs this code, and exits if the code fails."""
    checked = ast.unparse(_RequireReplacedAttributes().visit(ast.parse(dedent(code))))
    shim = write(directory / "shim/sitecustomize.py", _SITECUSTOMIZE.format(code=checked).encode())
    return os.environ | {"PYTHONPATH": str(shim.parent)}


def customise(directory, monkeypatch, code):
    """Have each Python that the test starts from now on run this code first."""
    shim_directory = environment_with(directory, code)["PYTHONPATH"]
    monkeypatch.setenv("PYTHONPATH", shim_directory, prepend=os.pathsep)
