"""A test that patches a name which has moved must fail, and not pass without its patch."""

import subprocess
import sys

import pytest

from tests.shims import environment_with


@pytest.mark.parametrize(
    ("code", "status"),
    [("import os\nos.getpid = int", 0), ("import os\nos.gone = int", 70), ("import gone", 70)],
)
def test_python_runs_only_if_the_patch_applies(tmp_path, code, status):
    command = [sys.executable, "-c", "import os; assert os.getpid() == 0"]
    assert subprocess.run(command, env=environment_with(tmp_path, code)).returncode == status
