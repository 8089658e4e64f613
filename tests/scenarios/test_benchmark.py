"""The benchmark still runs, and its checks and verdicts can fail. No speed is judged here."""

import subprocess

import pytest
from click.testing import CliRunner

from scenarios.benchmark.__main__ import main
from scenarios.benchmark.comparisons import either, faster, within
from scenarios.benchmark.cost_meter import Cost
from scenarios.benchmark.tools import TOOLS, Tool


def bench(tmp_path, case, *tools):
    options = ["--rounds=1", "--size=0.001", f"--work={tmp_path}"]
    return CliRunner().invoke(main, [case, *options, *(f"--tool={tool}" for tool in tools)])


def test_a_missing_peer_is_named_and_fails_its_target(tmp_path, monkeypatch):
    monkeypatch.setitem(TOOLS, "fsync", TOOLS["fsync"]._replace(needs="no-such-rsync"))
    result = bench(tmp_path, "small", "send", "fsync", "carry")
    assert result.exit_code == 1
    assert result.stdout.count(" s, 1 round |") == 2, result.exception
    assert "no-such-rsync is not installed" in result.stdout
    assert "cannot be judged without rsync `--fsync`" in result.stdout


def test_a_wrong_copy_ends_the_run(tmp_path, monkeypatch):
    def start(rig):
        def copy(into):
            subprocess.run(["cp", "-r", rig.source, into], check=True)
            (into / rig.files[0]).write_bytes(b"wrong")

        return copy

    monkeypatch.setitem(TOOLS, "cp", Tool("a liar", start, keeps=1))
    result = bench(tmp_path, "small", "cp")
    assert result.exit_code == 1
    assert "the copy by a liar differs" in result.output


@pytest.mark.parametrize(
    ("target", "is_met"),
    [
        (faster("send", 2.3, "rsync"), True),
        (faster("send", 2.3, "rsync", "tar"), False),
        (within("tar", 1.5, "send"), False),
        (within("rsync", 1.5, "tar"), True),
        (either(faster("send", 4, "rsync"), faster("send", 0.8, "tar")), True),
    ],
)
def test_verdicts(target, is_met):
    costs = {"send": Cost(1, 0, 0), "tar": Cost(2, 0, 0), "rsync": Cost(3, 0, 0)}
    assert target.judge(costs)[1] == is_met
