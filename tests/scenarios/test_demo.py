import subprocess
import sys
from pathlib import Path

import pytest

from scenarios.network import NETWORKS
from tests.support import write


def demo(*arguments):
    command = [sys.executable, "-m", "scenarios.demo", *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert "signed a receipt" in result.stdout and "archive holds all" in result.stdout
    return result.stdout


@pytest.mark.parametrize("scenario", sorted(path.name for path in NETWORKS.iterdir()))
def test_every_scenario_delivers_and_frees(scenario):
    demo(scenario)


def test_the_demo_takes_a_directory_and_leaves_it_alone(tmp_path):
    file = write(tmp_path / "my night/a.fits")
    assert "my night/a.fits" in demo("two-sinks", file.parent) and file.exists()
