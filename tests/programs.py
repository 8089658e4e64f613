"""Other people's programs, which some tests drive."""

import os
import shutil

import pytest


def program(name):
    """Its path. Without it the test is skipped, but fails under CI."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path
