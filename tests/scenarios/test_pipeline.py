"""The pipeline scenario kills its modules and its master, and nothing is left."""

import subprocess
import sys
from pathlib import Path

from tests.xfer.catalog.conftest import catalog_url as catalog_url
from tests.xfer.catalog.conftest import postgres as postgres


def test_the_scenario(catalog_url):
    command = [sys.executable, "-m", "scenarios.pipeline"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    assert done.stdout.count("No record, no file and no module is left.") == 4
    assert done.stdout.count("read back unchanged") == 4
