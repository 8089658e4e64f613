"""The ways to copy a tree that are timed: each of xfer's, and the other tools'.

Each is a function that starts its servers on its own `Rig`, and returns a function that copies the
source into a directory.
"""

import getpass
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scenarios.benchmark.common import MIB, start_clean
from scenarios.benchmark.cost_meter import Cost, metered
from scenarios.benchmark.delayed_link import FAR, DelayedLink
from scenarios.benchmark.nncp import Nncp
from scenarios.benchmark.sshd import Sshd
from scenarios.benchmark.standing_nodes import one_relay, start_linked
from scenarios.network import Network, configurations, wait_until
from scenarios.nodes import XFER, Argument, Node, Receiver, free_port

Copy = Callable[[Path], object]


@dataclass
class Rig:
    """One tool's work directory, servers and measured costs in one comparison."""

    work: Path
    source: Path
    files: list[Path]  # Relative to the source's parent.
    size: int
    link: DelayedLink | None
    stack: ExitStack
    servers: set[int] = field(default_factory=set)
    costs: list[Cost] = field(default_factory=list)

    @property
    def inbox(self) -> Path:
        return self.work / "archive/in"

    @property
    def host(self) -> str:
        return FAR if self.link else "127.0.0.1"

    def timing(self) -> AbstractContextManager[None]:
        start_clean(min(2560, 16 + 5 * (self.size + 4096 * len(self.files)) // (2 * MIB)))
        return metered(self.servers, self.costs)

    def time(self, *commands: Sequence[Argument]) -> None:
        with self.timing():
            _run(*commands)

    def sshd(self) -> Sshd:
        return self.stack.enter_context(Sshd(self.work / "ssh", self.host))

    def invitation(self) -> str:
        listen = ("--listen", f"{self.host}:{free_port()}")
        receiver = Receiver(Node(self.work / "sink"), self.inbox, *listen)
        return self.stack.enter_context(receiver).invitation

    def nodes(self, texts: dict[str, str], links: int) -> Network:
        start_linked(network := self.stack.enter_context(Network(self.work, texts)), links)
        return network

    def send(self, *arguments: Argument) -> list[Argument]:
        return Node(self.work / "summit").command("send", self.source, *arguments)


def _run(*commands: Sequence[Argument]) -> None:
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _have_come(awaited: list[Path]) -> bool:
    """Say whether all the files exist. Those found are dropped, so each is found only once."""
    while awaited and awaited[-1].exists():
        awaited.pop()
    return not awaited


def _one_hop(more: str = "") -> dict[str, str]:
    """Return one hop's configurations, with `more` appended to the summit's `[peers.archive]`."""
    texts = configurations("single-hop")
    return texts | {"summit": texts["summit"].partition("[[watch]]")[0] + more}


def _send(rig: Rig) -> Copy:
    to = rig.invitation()
    return lambda into: rig.time(rig.send("--to", to, "--into", into.name))


def _api(rig: Rig) -> Copy:
    code = "import sys, xfer; _, p, t, i, h = sys.argv; xfer.send(p, to=t, into=i, home=h).wait()"
    command: list[Argument] = [sys.executable, "-c", code, rig.source, rig.invitation()]
    return lambda into: rig.time([*command, into.name, rig.work / "summit"])


def _beside(rig: Rig, texts: Callable[[], dict[str, str]] = _one_hop, links: int = 1) -> Copy:
    rig.nodes(texts(), links)
    return lambda into: rig.time(rig.send("--to", "archive", "--into", into.name))


def _watch(rig: Rig, has_notice: bool = False) -> Copy:
    watch = '[[watch]]\ndir = "out"\nto = "archive"\nsettle = "0s"\n'
    rig.nodes(_one_hop(watch + has_notice * 'notice = "NOTICE"\n'), 1)

    def copy(into: Path) -> None:
        (draft := rig.work / into.name).mkdir()
        _run(["cp", "-a", rig.source, draft])
        awaited = [into / file for file in rig.files]
        if has_notice:
            (draft / "NOTICE").write_text("".join(f"{file}\n" for file in rig.files))
            awaited.append(into / "NOTICE")  # The notice is delivered last.

        with rig.timing():
            watched = draft.rename(rig.work / "summit/out" / into.name)
            wait_until(lambda: _have_come(awaited), 600)
            _run(["sync"])
        watched.rename(draft)  # Otherwise the watch's scans would slow the other tools.

    return copy


def _through_ssh(rig: Rig) -> Copy:
    sshd = rig.sshd()
    send = rig.send("-e", sshd.rsh, "--xfer-path", XFER, "--to")
    return lambda into: rig.time([*send, f"ssh://{rig.host}:{sshd.port}{into}"])


def _carry(rig: Rig) -> Copy:
    texts = {
        name: text.replace('address = "127.0.0.1:7001"', "").replace("key =", "disk = true\nkey =")
        for name, text in _one_hop().items()
    }
    nodes = rig.nodes(texts, 0).nodes
    (disk := rig.work / "disk").mkdir()
    load, unload = (nodes[name].command("carry", disk) for name in ("summit", "archive"))

    def copy(into: Path) -> None:
        awaited = [into / file for file in rig.files]

        def is_last_trip() -> bool:  # The first trip may leave before the node has read the job.
            _run(load, unload)
            return _have_come(awaited)

        with rig.timing():
            _run(rig.send("--to", "archive", "--into", into.name, "--no-wait"))
            wait_until(is_last_trip, 600)
            _run(load)  # Bring the receipts back.

    return copy


def _rsync(rig: Rig, *options: str) -> Copy:
    sshd = rig.sshd()
    return lambda into: rig.time([*sshd.rsync(rig.source, into), *options], ["sync"])


def _rsync_twice(rig: Rig) -> Copy:
    sshd = rig.sshd()

    def copy(into: Path) -> None:
        halfway = rig.work / into.name
        second = sshd.rsync(halfway / rig.source.name, into)
        rig.time(sshd.rsync(rig.source, halfway), second, ["sync"])

    return copy


def _tar(rig: Rig) -> Copy:
    ssh = rig.sshd().ssh
    pack = shlex.join(["tar", "-b512", "-cf-", "-C", str(rig.source.parent), rig.source.name])

    def copy(into: Path) -> None:
        unpack = shlex.quote(shlex.join(["tar", "-b512", "-Bxpf-", "-C", str(into)]))
        rig.time(["bash", "-o", "pipefail", "-c", f"{pack} | {ssh} {rig.host} {unpack}"], ["sync"])

    return copy


def _rclone(rig: Rig) -> Copy:
    sftp = {
        "host": rig.host,
        "port": rig.sshd().port,
        "user": getpass.getuser(),
        "key-file": rig.work / "ssh/user",
        "known-hosts-file": rig.work / "ssh/known_hosts",
        "ciphers": "aes128-gcm@openssh.com",
        "chunk-size": "255k",
        "disable-hashcheck": "true",
        "shell-type": "unix",
    }
    # Use the variable, since older versions lack the option. They always write in place.
    command = ["env", "RCLONE_INPLACE=true", "rclone", "copy", "-q", "--config=/dev/null"]
    command += ["--transfers=16", "--no-check-dest", "--create-empty-src-dirs"]
    command += [f"--sftp-{key}={value}" for key, value in sftp.items()]
    return lambda into: rig.time(
        [*command, rig.source, f":sftp:{into / rig.source.name}"], ["sync"]
    )


def _nncp(rig: Rig) -> Copy:
    nncp = Nncp(rig.work, rig.inbox, rig.stack)

    def copy(into: Path) -> None:
        with rig.timing():
            nncp.deliver({rig.source.parent / file: Path(into.name, file) for file in rig.files})

    return copy


def _cp(rig: Rig) -> Copy:
    return lambda into: rig.time(["cp", "-r", rig.source, into], ["sync"])


def _bare_tcp(rig: Rig) -> Copy:
    def copy(into: Path) -> None:
        assert rig.link
        with rig.timing():
            rig.link.carry(rig.size)

    return copy


class Tool(NamedTuple):
    title: str
    start: Callable[[Rig], Copy]
    needs: str = ""  # The programs that must be installed.
    keeps: int = 3  # How many of bytes, mode and mtime the tool preserves, in that order.
    is_slow: bool = False


_RSYNC = "rsync ssh sshd"
OURS = {
    "send": Tool("`xfer send`", _send),
    "beside": Tool("`send` beside a node", _beside),
    "watch": Tool("a watch", _watch),
    "notice": Tool("a notice", partial(_watch, has_notice=True)),
    "api": Tool("the Python API", _api),
    "ssh": Tool("`send` through ssh", _through_ssh, "ssh sshd"),
    "carry": Tool("a carried disk", _carry),
    "split": Tool('`split = "1MiB"`', partial(_beside, texts=lambda: _one_hop('split = "1MiB"'))),
    "relay": Tool("xfer through a relay", partial(_beside, texts=one_relay, links=2)),
}
TOOLS = OURS | {
    "rsync": Tool("rsync", _rsync, _RSYNC, 2),
    "fsync": Tool("rsync `--fsync`", lambda rig: _rsync(rig, "--fsync"), _RSYNC, 2, is_slow=True),
    "twice": Tool("rsync twice", _rsync_twice, _RSYNC, 2),
    "tar": Tool("tar", _tar, "tar bash ssh sshd", 2),
    "rclone": Tool("rclone", _rclone, "rclone ssh sshd", 1, is_slow=True),
    "nncp": Tool("NNCP", _nncp, "nncp-daemon", 1, is_slow=True),
    "cp": Tool("`cp -r`, the limit", _cp, keeps=1),
    "tcp": Tool("8 bare TCP connections", _bare_tcp, keeps=0),
}
