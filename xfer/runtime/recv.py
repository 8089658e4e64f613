"""Run a node that delivers what its senders ship into one inbox."""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from bus.link.connections import Address
from xfer.actions import Report
from xfer.errors import UsageError, XferError, cause, show
from xfer.events import Admitted
from xfer.home import Home, read_json, write_json
from xfer.ledger.owners import Owners
from xfer.runtime.door import Door
from xfer.runtime.loop import Loop
from xfer.sink.inbox import Inbox, InboxMissing
from xfer.sink.sink import Sink


class _Memory(Struct):
    """What earlier runs of `recv` leave for the next, and for `invite`."""

    address: str = ""
    mounts: dict[str, str] = {}  # For each inbox, the mount point that it was on.


class Recv:
    def __init__(
        self,
        home: Home,
        directory: Path,
        listen: Address,
        advertise: Address | None,
        on_report: Callable[[Report], None],
    ) -> None:
        self._loop = loop = Loop(home, on_report)
        self._on_report = on_report
        try:
            bound = loop.sockets.listen(listen, Door(home, loop.peers, self._on_admitted))
        except OSError as error:
            raise XferError(
                f"cannot listen on {listen}: {cause(error)}. Choose another with --listen."
            ) from None
        self.address = advertise or _as_others_see(bound)
        memory = _recall(home)
        inbox = _open_inbox(home, directory, memory)
        memory.address = str(self.address)
        write_json(_memory_file(home), memory)
        owners = Owners.open(home.index, home.name, loop.keeper.log)
        loop.node.receive(Sink(inbox, loop.keeper.ledger, owners, loop.clock, loop.node.emit))
        loop.stop_on_signals()

    def run(self) -> None:
        self._loop.run(lambda: False)

    def _on_admitted(self, name: str, key: str) -> None:
        self._loop.node.note(Admitted(name, key))
        self._on_report(Report("note", f"admitted {name}"))


def last_address(home: Home) -> Address:
    address = _recall(home).address
    if not address:
        raise UsageError("this node has never listened. Run `xfer recv` first, or give --address.")
    return Address.parse(address)


def _open_inbox(home: Home, directory: Path, memory: _Memory) -> Inbox:
    inbox = Inbox(directory, home.name, home.path)
    if inbox.path == home.path:
        raise UsageError("the inbox cannot be the node's home. Choose another directory.")
    name = show(inbox.path)
    mount = show(next(p for p in (inbox.path, *inbox.path.parents) if os.path.ismount(p)))
    # An inbox that was simply removed is made again. One whose disk has gone is not.
    if memory.mounts.get(name, mount) != mount and not inbox.staging.parent.exists():
        raise InboxMissing(inbox.path)
    try:
        inbox.create()
    except OSError as error:
        raise XferError(
            f"cannot use {name} as an inbox: {cause(error)}. Choose a directory that you can write."
        ) from None
    memory.mounts[name] = mount
    return inbox


def _as_others_see(bound: Address) -> Address:
    if bound.host not in ("0.0.0.0", "::"):
        return bound
    import socket

    full = socket.getfqdn()
    is_useful = full.startswith(socket.gethostname())
    return Address(full if is_useful else socket.gethostname(), bound.port)


def _memory_file(home: Home) -> Path:
    return home.path / "recv.json"


def _recall(home: Home) -> _Memory:
    file = _memory_file(home)
    return read_json(file, _Memory) if file.exists() else _Memory()
