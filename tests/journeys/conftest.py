"""The settings in which each journey runs.

`JOURNEYS_DISK=btrfs` puts every setting on a new file system of that kind, or on tmpfs.
"""

import json
import os
import random
import shutil
from dataclasses import dataclass
from functools import partial

import pytest

from scenarios.network import Network
from tests.conftest import Site, has_bug
from tests.journeys import users
from tests.journeys.terminal import left_on_screen, terminal
from tests.support import MIB, as_ordinary_user, wait_until, write


@dataclass(frozen=True, kw_only=True)
class Setting:
    has_users: bool = False  # The nodes run as one ordinary user, and the producer is another.
    has_terminal: bool = False
    on_network: tuple[str, ...] = ()  # The directories that are network mounts.
    disk: str | None = None

    @property
    def sees_writers(self):
        return not self.has_users and "out" not in self.on_network


SETTINGS = {
    "ordinary_user": Setting(has_users=True),
    "terminal": Setting(has_terminal=True),
    "network_source": Setting(on_network=("out",)),
    "network_inbox": Setting(on_network=("in",)),
    "network_homes": Setting(on_network=("summit", "archive")),
    "xfs": Setting(disk="xfs"),
}

# How full this machine's disk is has no bearing on a journey.
_CHECK = '[check]\ndisk_used = "off"\ndisk_full_in = "off"\n'
_SUMMIT = f"""name = "summit"
{_CHECK}
[peers.archive]
key = "KEY OF archive"
address = "127.0.0.1:7001"
"""
_ARCHIVE = f"""name = "archive"
listen = "127.0.0.1:7001"
{_CHECK}
[peers.summit]
key = "KEY OF summit"

[[inbox]]
dir = "../in"
from = ["summit"]
"""


class World(Site):
    """A producer writes in `out`, and the node `summit` sends to `archive`, whose inbox is `in`."""

    create_homes = Network.create_homes  # By the command, and as the nodes' user.

    def __init__(self, root, setting, **options):
        self.setting = setting
        self.out, self.inbox = root / "out", root / "in"
        # On a network mount, the producer is another client of the server.
        self._producers_view = root / "server/out" if "out" in setting.on_network else self.out
        self.last_output = ""  # With all that a terminal was sent, even if it was erased later.
        super().__init__(root, {"summit": _SUMMIT, "archive": _ARCHIVE}, cwd=root, **options)

    def produce(self, name, content=b"data"):
        """Write a file in `out` as the producer, and return its bytes. `content` may be a size."""
        content = random.randbytes(content) if isinstance(content, int) else content
        with self.begin(name) as file:
            file.write(content)
        return content

    def begin(self, name):
        """A file in `out` that the producer has open for writing."""
        path = self._producers_view / name
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("wb", buffering=0)
        if self.setting.has_users:
            os.chown(path, users.PRODUCER, users.PRODUCER)
            path.chmod(0o644)
            for directory in path.relative_to(self.root).parents[:-1]:
                os.chown(self.root / directory, users.PRODUCER, users.SHARED_GROUP)
                (self.root / directory).chmod(0o2775)
        return file

    def watch(self, keys):
        """Give `summit` a watch on `out`, with these lines of TOML."""
        table = '[[watch]]\ndir = "../out"\nto = "archive"\nsettle = "0s"\n'
        self.configure("summit", f"{_SUMMIT}{table}{keys}\n")

    def xfer(self, *arguments, at="summit", exits=0):
        """Run a command, and return what its user then sees of stdout and stderr."""
        transcript = write(self.root / "transcript", b"")
        process, recorder = self._start(at, arguments, transcript)
        try:
            process.wait()
        finally:
            process.kill()
        if recorder:
            recorder.join()
        self.last_output = transcript.read_bytes().decode()
        seen = left_on_screen(self.last_output) if recorder else self.last_output
        assert process.returncode == exits and not has_bug(seen), seen
        return seen

    def launch(self, name):
        self.processes[name], _ = self._start(name, ["run"], self.root / f"{name}.stderr")

    def await_held(self, **expected):
        """Wait until `status` counts this many files in the watch for each reason, and no more."""

        def held():
            (watch,) = json.loads(self.xfer("status", "--json"))["watches"]
            return {each["reason"]: each["amount"]["files"] for each in watch["held"]}

        _await_equal(held, expected)

    def await_left(self, expected):
        """Wait until `out` holds just these files. `status` omits one that is being deleted."""
        _await_equal(lambda: self.held("out"), expected)

    def _start(self, name, arguments, transcript):
        if self.setting.has_terminal:
            with terminal(transcript) as (options, recorder):
                return self.nodes[name].start(*arguments, **options), recorder
        with transcript.open("a") as file:
            return self.nodes[name].start(*arguments, stdout=file, stderr=file), None


def _await_equal(look, expected):
    try:
        wait_until(lambda: look() == expected, pause_s=0.3)
    except TimeoutError:
        assert look() == expected


def _prepare(root, setting, mounts, small_disk):
    """Mount what the setting calls for, and return the options for its processes."""
    disk = os.environ.get("JOURNEYS_DISK") or setting.disk
    if os.geteuid() and (disk or setting.on_network or setting.has_users):
        pytest.skip("this setting needs root")
    if disk == "tmpfs":
        small_disk(root.name, 512 * MIB)
    elif disk:
        mounts.disk(root, 512 * MIB, disk)
    for name in setting.on_network:
        mounts.network(root / name, root / "server" / name)
    (root / "out").mkdir(parents=True, exist_ok=True)
    environment = {"PATH": os.defpath, "HOME": str(root), "LANG": "C.UTF-8", "TERM": "xterm"}
    if libraries := os.environ.get("LD_LIBRARY_PATH"):  # Some interpreters cannot start without it.
        environment["LD_LIBRARY_PATH"] = libraries
    if not setting.has_users:
        return {"env": environment, "preexec_fn": as_ordinary_user}
    os.chown(root, users.NODE, users.NODE)
    root.parent.chmod(0o755)
    return {"env": environment, "preexec_fn": partial(users.become_node_user, root.parent)}


@pytest.fixture(params=SETTINGS)
def world(request, tmp_path, mounts, small_disk):
    root, setting = tmp_path / "site", SETTINGS[request.param]
    options = _prepare(root, setting, mounts, small_disk)
    with World(root, setting, **options) as world:
        yield world
    for name in world.nodes:
        print(name, world.said(name)[-3000:], sep="\n")
        assert not has_bug(world.said(name))
    for directory in (world.out, world.inbox):
        shutil.rmtree(directory, ignore_errors=True)
