"""What earlier releases wrote opens whole. `tests/fixtures/README.md` says what is there."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from scenarios.network import Network
from scenarios.nodes import Node, describe, free_port
from tests.support import wait_until, write

FORMATS = ["format-1"]
HOMES = ("summit", "base", "archive", "guest")
OPEN = {"large.txt": b"large\n" * 3_000_000, "queued.txt": b"queued\n"}


class AtItsOldPath(Node):
    """An origin's log names its originals by where they were."""

    def command(self, *arguments):
        script = 'mount --bind "$0" /srv && exec "$@"'
        mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
        xfer = super().command()[0]
        home = f"/srv/xfer/{self.home.name}"
        return [*mounted, self.home.parents[1], xfer, "--home", home, *arguments]


@pytest.fixture(params=FORMATS)
def fixtures(request):
    return Path(__file__).parents[1] / "fixtures" / request.param


@pytest.fixture
def old(fixtures, tmp_path):
    """The homes as they were, but on ports that are free."""
    subprocess.run(["tar", "-xof", fixtures / "homes.tar.xz", "-C", tmp_path], check=True)
    with Network(tmp_path / "xfer", {}) as site:
        site.nodes = {name: Node(site.root / name) for name in HOMES}
        site.ports = {name: free_port() for name in HOMES}
        for name, file, peer in (
            ("summit", "xfer.toml", "base"),
            ("summit", "peers/guest.json", "guest"),
            ("base", "xfer.toml", "archive"),
            ("archive", "xfer.toml", ""),
        ):
            text = (site.root / name / file).read_text()
            for key, node in (("listen", name), ("address", peer)):
                found = rf"({key}\W+127\.0\.0\.1:)\d+"
                text = re.sub(found, rf"\g<1>{site.ports.get(node)}", text)
            (site.root / name / file).write_text(text)
        yield site
    shutil.rmtree(tmp_path)


def inbox(old):
    return {file.name: file.read_bytes() for file in old.files("archive/in")}


def is_all_freed(old):
    return not (old.queued() or list(old.root.glob("archive/in/.xfer/*/*")))


def test_a_packet_is_verified_and_unpacked(old, fixtures):
    result = old.nodes["guest"].run("unpack", fixtures / "packet.jar", "--into", old.root / "new")
    assert (result.returncode, result.stderr) == (0, "")
    assert describe(old.root / "new/night", times=False) == describe(old.root / "night", False)
    assert (old.root / "new/night/sent.txt").stat().st_mtime == 1_700_000_000


def test_a_log_is_traced(old):
    def trace(name):
        result = old.nodes["guest"].run("trace", name, "--json", "--logs", old.root / "summit/log")
        (story,) = json.loads(result.stdout)
        return [step["event"] for step in story["steps"]], story["state"]

    steps, state = trace("consumed.txt")
    assert {"planned", "file", "relayed", "received", "receipt", "released"} <= set(steps)
    assert state == "delivered to archive; the original is kept"
    assert trace("large.txt")[1].startswith("waiting for a receipt from archive")


def test_queued_jars_and_staged_pieces_make_whole_files_without_the_origin(old):
    old.start("base", "archive")
    wait_until(lambda: len(old.files("archive/in")) == 2 and is_all_freed(old))
    assert inbox(old) == OPEN


def test_remembered_peers_still_know_each_other(old):
    listen = f"127.0.0.1:{old.ports['guest']}"
    old.processes["guest"] = guest = old.nodes["guest"].start(
        "recv", old.root / "guest/in", "--listen", listen, stderr=subprocess.DEVNULL
    )
    with guest.stdout:
        assert guest.stdout.readline()
    result = old.nodes["summit"].run("send", write(old.root / "new.txt"), "--to", "guest")
    assert result.returncode == 0, result.stderr
    assert (old.root / "guest/in/new.txt").read_bytes() == b"data"


@pytest.mark.parametrize("has_index", [True, False])
def test_a_watch_finishes_its_open_shipments_and_ships_nothing_again(old, has_index):
    old.nodes["summit"] = summit = AtItsOldPath(old.root / "summit")
    if subprocess.run([*summit.command()[:7], "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system")
    for name in () if has_index else HOMES:
        shutil.rmtree(old.root / name / "index")
    names = {file.name.split(".")[1] for file in old.queued()}
    write(old.root / "summit/out/new.txt")
    old.start("summit", "base", "archive")

    def released():
        events = map(json.loads, summit.run("log", "--json").stdout.splitlines())
        return {e["shipment"][7:]: e.get("holders") for e in events if e["event"] == "released"}

    wait_until(lambda: "new.txt" in inbox(old) and names <= set(released()) and is_all_freed(old))
    assert [released()[name] for name in names] == ["archive:0"] * 2
    assert inbox(old) == OPEN | {"new.txt": b"data"}
