import subprocess
import sys
from pathlib import Path

from tests.support import write


def test_the_demo_sends_the_chosen_directory_and_traces_a_file(tmp_path):
    file = write(tmp_path / "my night/a.fits")
    demo = [sys.executable, "-m", "scenarios.demo", file.parent]
    result = subprocess.run(demo, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "signed a receipt" in result.stdout and "0 differ" in result.stdout and file.exists()
