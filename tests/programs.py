"""Other people's programs, which some tests drive."""

import shutil

import pytest


def program(name):
    """Its path. Without it the test is skipped."""
    if not (path := shutil.which(name)):
        pytest.skip(f"{name} is not installed")
    return path
