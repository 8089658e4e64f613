"""A dry run names what the real run would send and delete."""

import json
import os

import pytest

from scenarios.nodes import describe
from tests.support import MIB, write


def corrupt(path, offset):
    status = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def rehearse(net, *arguments):
    """Returns the dry run's lines, once the real run has done just as much."""
    before = describe(net.root / "d"), describe(net.archive.inbox)
    dry = json.loads(net.try_send("d", "--json", "--dry-run", *arguments).stdout)
    assert (describe(net.root / "d"), describe(net.archive.inbox)) == before
    real = json.loads(net.try_send("d", "--json", *arguments).stdout)
    for report in (dry, real):
        del report["sinks"]["archive"]["wire_bytes"]
    assert (dry["sinks"], dry["deleted"]) == (real["sinks"], real["deleted"])
    return sorted(dry["would"])


@pytest.mark.parametrize("more", [(), ("--atomic",)])
def test_f50_a_dry_run_compares_bytes_as_the_real_run_does(net, more):
    for name, size in {"small": 10, "sound": 10, "touched": 10, "large": 17 * MIB}.items():
        write(net.root / "d" / name, size)
    (net.root / "d/link").symlink_to("small")
    net.send("d")
    corrupt(net.archive.inbox / "d/small", 5)
    corrupt(net.archive.inbox / "d/large", 16 * MIB + 5)
    os.utime(net.root / "d/touched", (0, 0))
    assert rehearse(net, "--checksum", *more) == [
        f"d/{name}: send to archive" for name in ("", "large", "small")
    ]


def test_f50_a_dry_run_names_only_what_a_move_would_delete(net):
    for name in ("there", "new", "open/a", "fixed/a", "mixed/a", "mixed/b.tmp", "taken", "all/a"):
        write(net.root / "d" / name)
    net.send("d/there", "--into", "d")
    (net.archive.inbox / "d/taken").mkdir()
    (net.root / "d/fixed").chmod(0o555)
    with (net.root / "d/open/a").open("ab"):
        lines = rehearse(net, "--move", "--exclude", "*.tmp")
    deleted = [line.partition(":")[0] for line in lines if line.endswith("delete")]
    assert deleted == ["d/all/", "d/all/a", "d/mixed/a", "d/new", "d/there"]
    assert "d/fixed/a: send to archive; keep, since Permission denied" in lines
    assert "d/taken: archive may refuse it, since its name is taken" in lines
