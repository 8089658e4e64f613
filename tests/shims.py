"""Run a real `xfer` in a Python that a test has changed, to stand for another machine or a bug."""

import os
from textwrap import dedent

from tests.support import write


def environment_with(directory, code):
    """An environment in which each Python first runs this code."""
    shim = write(directory / "shim/sitecustomize.py", dedent(code).encode())
    return os.environ | {"PYTHONPATH": str(shim.parent)}
