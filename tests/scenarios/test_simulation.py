"""Each runs in a process of its own, because a simulation stands in for the whole kernel."""

import subprocess
import sys
from pathlib import Path

import pytest

from scenarios.simulation.bugs import BUGS


def simulate(*arguments, passes=True):
    command = [sys.executable, "-m", "scenarios.simulation", "--jobs=1", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (result.returncode, result.stderr) == (not passes, ""), result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("first", range(0, 200, 20))
def test_the_promises_hold(first):
    assert "20 runs kept every promise" in simulate(first, first + 19)


@pytest.mark.parametrize("fault", ["power_loss", "kill", "failed_sync", "full_disk"])
def test_f14_no_crash_point_loses_or_doubles_a_file(fault):
    assert "freed: 0" not in simulate(1, "--nodes=2", "--every-point", f"--fault={fault}")


@pytest.mark.parametrize("bug", BUGS)
def test_a_deliberate_bug_is_caught(bug):
    assert simulate(0, 1000, f"--bug={bug}").startswith("Caught by seed")


def test_a_failing_seed_replays_exactly():
    faults = ("--fault=kill", "--fault=power_loss", "--fault=stall")
    bug = ("--bug=log-not-synced", "--nodes=4", *faults)  # Many seeds catch it, so one is near.
    seed, verdict = simulate(20, 1000, *bug).removeprefix("Caught by seed ").split(": ", 1)
    first, second = (simulate(seed, *bug, passes=False) for _ in range(2))
    assert first == second and first.endswith(verdict) and " FAULT " in first
