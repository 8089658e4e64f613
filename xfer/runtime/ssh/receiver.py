"""The receiver that a sender starts through ssh. It admits only that sender, and ends with it."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from bus.link.address import Address
from bus.link.messages import VERSION
from xfer.base.actions import OnReport
from xfer.base.errors import EXPECTED, XferError, cause
from xfer.config import model
from xfer.config.model import Peer
from xfer.runtime.ssh import protocol
from xfer.runtime.ssh.protocol import HELLO, LINE_BYTES, ReceiverReady, ReceiverRequest
from xfer.runtime.ssh.receiver_homes import claim_home
from xfer.runtime.ssh.tunnel import Tunnel

_SILENCE_S = 300.0  # sshd may take hours to notice that the sender's machine has gone.
_LOOPBACK = "127.0.0.1"


def answer(users_home: Path, on_report: OnReport) -> None:
    """Serve the sender at the other end of stdin and stdout, until it goes away."""
    incoming = sys.stdin.buffer
    _write(HELLO)
    # This import is slow, so do it while `HELLO` and the request cross the network.
    from xfer.runtime.apply_config import NodeRuntime

    if not (line := incoming.readline(LINE_BYTES)):
        return
    sshd_host = _address_of_sshd()
    try:
        wanted = msgspec.json.decode(line, type=ReceiverRequest)
        if wanted.link_version != VERSION:
            from importlib.metadata import version

            release = version("xfer-toolkit")
            refusal = protocol.refusal_of_versions(release, there=VERSION, here=wanted.link_version)
            raise XferError(refusal)
        inbox = Path(os.path.realpath(os.path.expanduser(os.fsdecode(wanted.directory))))
        is_absent = wanted.dry_run and not inbox.exists()
        home, claim = claim_home(users_home, wanted, b"" if is_absent else bytes(inbox))
        guest = Peer(wanted.key, is_configured=False, is_admitted=True)
        if not home.peer_file(model.check_name(wanted.name)).exists():
            home.remember(wanted.name, guest)
        inbox = home.path.with_suffix(".empty") if is_absent else inbox
        runtime = NodeRuntime(home, on_report, guest_inbox=inbox)
        listen = Address(sshd_host or _LOOPBACK, 0)
        runtime.apply(home.config, watches=False, network=True, listen=listen)
    except (*EXPECTED, msgspec.DecodeError) as error:
        _write(msgspec.json.encode(ReceiverReady(cause(error))) + b"\n")
        return
    runtime.loop.stop_on_signals()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A hang-up also ends stdin, which stops us.
    bound = runtime.bound
    assert bound is not None
    address = str(bound) if sshd_host else ""
    ready = ReceiverReady(
        name=home.name, key=home.key.public, address=address, link_version=VERSION
    )
    _write(msgspec.json.encode(ready) + b"\n")
    tunnel = Tunnel(incoming, _write)

    def run_tunnel() -> None:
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

    for call in (run_tunnel, await_silence):
        threading.Thread(target=stop_after, args=(call,), daemon=True).start()
    runtime.loop.run(lambda: False)


def _address_of_sshd() -> str | None:
    """The local address that the sender's ssh reached, if we can listen on it. We use no other."""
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
