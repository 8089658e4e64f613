"""A short soak, and proof that its oracle can fail."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from scenarios.disks import succeeds
from scenarios.network import Network
from scenarios.soak.oracle import Oracle
from tests.shims import environment_with
from tests.support import wait_until, write

SOAK = [sys.executable, "-m", "scenarios.soak", "--seed", "1"]
TOP = Path(__file__).parents[2]


def soak(*arguments, **environment):
    return subprocess.run(
        [*SOAK, *arguments], cwd=TOP, env=os.environ | environment, capture_output=True, text=True
    )


def test_a_short_soak_loses_doubles_and_leaves_nothing():
    result = soak("--kills", "15")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r" 15  kills\n", result.stdout) and "files consumed" in result.stdout
    if os.environ.get("CI") and succeeds("unshare", "--net", "--mount", "true"):
        assert "a namespace for each node" in result.stdout and "full disks" in result.stdout


def test_on_loopback_too_it_catches_a_sink_that_confirms_files_it_has_not_kept(tmp_path):
    bug = """import os
from xfer.fs import durable
from xfer.sink.stores.directory import subtree_staging
subtree_staging.find = lambda *_: []  # So that each file has a rename of its own.
def rename_new(old_dir, old, new_dir, new, rooted=None, real=durable.rename_new):
    is_lost = new == b"0.dat"
    os.unlink(old, dir_fd=old_dir) if is_lost else real(old_dir, old, new_dir, new, rooted)
durable.rename_new = rename_new"""
    shim = environment_with(tmp_path, bug)["PYTHONPATH"]
    result = soak("--kills", "1", "--plain", PYTHONPATH=shim, TMPDIR=str(tmp_path))
    assert result.returncode == 1 and "lost: 0/0/0.dat at mirror" in result.stdout, result.stderr
    assert "loopback" in result.stdout and list(tmp_path.glob("xfer-soak-failed-*/summit.stderr"))


def test_a_soak_that_is_killed_leaves_no_node_and_no_file(tmp_path):
    def nodes():
        found = []
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                found.append(file.read_bytes())
        return [line for line in found if bytes(tmp_path) in line and line.endswith(b"\0run\0")]

    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(SOAK, cwd=TOP, env=environment, stdout=subprocess.PIPE) as running:
        try:
            if b"a namespace for each" not in b"".join(running.stdout.readline() for _ in "123"):
                running.send_signal(signal.SIGINT)
                running.wait()
                pytest.skip("this user cannot make namespaces")
            wait_until(nodes)
        finally:
            running.kill()
    wait_until(lambda: not nodes())
    assert not list(tmp_path.glob("*/*"))


@pytest.fixture
def outcome(tmp_path):
    """That of a sound run, in which `b` was overwritten and the archive's `a` was consumed."""
    network = Network(tmp_path, {})
    oracle = Oracle(network)
    oracle.wrote("a", b"a", overwrites=False)
    oracle.wrote("b", b"old", overwrites=False)
    oracle.wrote("b", b"new", overwrites=True)
    oracle.took("archive", "a", write(tmp_path / "taken", b"a"))
    write(tmp_path / "archive/disk/in/b", b"new")
    for name, content in {"a": b"a", "b": b"new", "b.~1~": b"old"}.items():
        write(tmp_path / "mirror/disk/in" / name, content)
    assert not oracle.faults()
    return oracle


@pytest.mark.parametrize(
    ("changes", "faults"),
    [
        ({"mirror/disk/in/a": None}, ["lost: a at mirror"]),
        ({"mirror/disk/in/a": b"A"}, ["lost: a at mirror", "never written: a at mirror"]),
        ({"archive/disk/in/b": b"old"}, ["lost: b at archive"]),
        ({"archive/disk/in/a": b"a"}, ["doubled: a at archive"]),
        ({"mirror/disk/in/b.~2~": b"old"}, ["doubled: b at mirror"]),
        (
            {"mirror/disk/in/b": b"old", "mirror/disk/in/b.~1~": b"new"},
            ["displaced by an older version: b at mirror"],
        ),
        ({"south.stderr": b"Traceback (most recent call last):"}, ["traceback: south"]),
        *(
            ({path: b""}, [f"left behind: {path}"])
            for path in (
                "summit/out/d/a",
                "summit/out/.xfer-deleting-0-0",
                "north/queue/mirror/a.jar",
                "south/.0.draft",
                "mirror/disk/in/.xfer/mirror.staging/a.intent",
            )
        ),
    ],
)
def test_the_oracle_names_each_kind_of_fault(outcome, tmp_path, changes, faults):
    for path, content in changes.items():
        (tmp_path / path).unlink() if content is None else write(tmp_path / path, content)
    assert outcome.faults() == faults
