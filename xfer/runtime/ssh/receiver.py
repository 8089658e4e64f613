"""The receiver that a sender starts through ssh. It admits only that sender, and ends with it.

It has a home of its own for each sender and directory, under `ssh/` in the user's home. So it
needs nothing of a node that runs there, and finds what it had staged when the send is run again.
"""

import fcntl
import itertools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import IO

import msgspec

from bus.link.address import Address
from xfer import config, durable
from xfer.actions import Report
from xfer.config import Peer
from xfer.errors import EXPECTED, cause
from xfer.home import Home, host_name
from xfer.runtime.ssh.protocol import HELLO, LINE_BYTES, Ready, Wanted, name_ending
from xfer.runtime.ssh.tunnel import Tunnel

_SILENCE_S = 300.0  # sshd may take hours to notice that the sender's machine has gone.
_LOOPBACK = "127.0.0.1"


def answer(users_home: Path, on_report: Callable[[Report], None]) -> None:
    incoming = sys.stdin.buffer
    _write(HELLO)
    from xfer.runtime.daemon import Daemon  # While that and its answer cross.

    if not (line := incoming.readline(LINE_BYTES)):
        return
    outer = _address_of_sshd()
    try:
        wanted = msgspec.json.decode(line, type=Wanted)
        inbox = Path(os.path.realpath(os.path.expanduser(os.fsdecode(wanted.directory))))
        is_absent = wanted.dry_run and not inbox.exists()
        home, claim = _claim_home(users_home, wanted, b"" if is_absent else bytes(inbox))
        guest = Peer(wanted.key, is_configured=False, is_admitted=True)
        if not home.peer_file(config.check_name(wanted.name)).exists():
            home.remember(wanted.name, guest)
        inbox = home.path.with_suffix(".empty") if is_absent else inbox
        daemon = Daemon(home, on_report, inbox, Address(outer or _LOOPBACK, 0))
    except (*EXPECTED, msgspec.DecodeError) as error:
        _write(msgspec.json.encode(Ready(cause(error))) + b"\n")
        return
    bound = daemon.station.bound
    assert bound is not None
    ready = Ready("", home.name, home.key.public, str(bound) if outer else "")
    _write(msgspec.json.encode(ready) + b"\n")
    tunnel = Tunnel(incoming, _write)

    def follow() -> None:
        tunnel.run(lambda: socket.create_connection((bound.host, bound.port), 5))

    def await_silence() -> None:
        heard = -1
        while heard != (heard := tunnel.frames):
            time.sleep(_SILENCE_S)

    def stop_after(call: Callable[[], None]) -> None:
        try:
            call()
        finally:
            claim.close()
            os.kill(os.getpid(), signal.SIGTERM)

    for call in (follow, await_silence):
        threading.Thread(target=stop_after, args=(call,), daemon=True).start()
    daemon.run()


def _claim_home(users_home: Path, wanted: Wanted, inbox: bytes) -> tuple[Home, IO[bytes]]:
    """The first that no other send is using. One whose sender has gone is worth waiting for."""
    homes = users_home / "ssh"
    if not homes.is_dir():
        durable.make_directories(users_home, 0o700)
        durable.make_directories(homes, 0o700)
    # Hosts may share the user's home.
    purpose = repr((os.uname().nodename, wanted.name, wanted.key, inbox))
    paths = (homes / f"{sha256(purpose.encode()).hexdigest()[:16]}-{n}" for n in itertools.count())
    while True:
        path = next(paths)
        claim = path.with_suffix(".claim").open("ab")
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            claim.close()
    home = Home(path)
    with (path / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    if not home.name.endswith(ending := name_ending(home.key.public)):
        home.rename(host_name()[:50] + ending)
        home.unlock()
        home = Home(path)
    return home, claim


def _address_of_sshd() -> str | None:
    """The only interface to listen on: the one by which the sender came."""
    try:
        host = os.environ["SSH_CONNECTION"].split()[2]
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, 0), family=family).close()
    except (LookupError, OSError):
        return None
    return host


def _write(data: bytes | memoryview) -> None:
    while data:
        data = data[os.write(1, data) :]
