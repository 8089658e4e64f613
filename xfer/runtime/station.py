"""A home at work: its node with its configuration in force, its sockets, and its inboxes."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from bus import keys
from bus.link.address import Address
from bus.link.connections import UNKNOWN_KEY
from bus.link.dialler import Dial
from xfer.actions import Report
from xfer.config import Config, InboxRule, Peer
from xfer.errors import EXPECTED, UsageError, XferError, cause, show
from xfer.events import Admitted
from xfer.home import Home, read_json, write_json
from xfer.runtime.door import Door
from xfer.runtime.loop import Loop

if TYPE_CHECKING:
    from xfer.runtime.status.lookout import Lookout
    from xfer.stages.stager import Stager


class _Memory(Struct):
    """What one run leaves for the next, and for `invite`."""

    address: str = ""
    mounts: dict[str, str] = {}  # For each inbox, the mount point that it was on.


class Station:
    def __init__(self, home: Home, on_report: Callable[[Report], None]) -> None:
        """The caller holds the home's lock."""
        self.home, self.on_report = home, on_report
        self.loop = Loop(home, on_report)
        self.node = self.loop.node
        self.config = home.config
        self.bound: Address | None = None
        self.guest_inbox: Path | None = None  # For the senders that invitations admit.
        self.reload: Callable[[], None] = lambda: None  # A standing node's.
        self.stager: Stager | None = None  # A standing node's, if it has or had stages.
        self._door = Door(home, self.loop.keeper.ledger, self._on_admitted)
        self._listening: Address | None = None
        self._guest_dials: dict[str, list[Dial]] = {}
        self._unsaved: dict[str, Peer] = {}
        self._is_networked = False
        self.node.links.on_up = self._remember

    @cached_property
    def lookout(self) -> "Lookout":
        from xfer.runtime.status.lookout import Lookout  # A one-off send does without.

        return Lookout(self)

    def apply(self, config: Config, watches: bool, network: bool, listen: Address | None) -> None:
        """Put a configuration in force. If this raises, the old one still is."""
        if config.name != self.home.name:
            raise UsageError("a running node cannot change its name. Stop it first.")
        dialled = self._unsaved.keys() & {name for name, each in self._guest_dials.items() if each}
        unsaved = {name: self._unsaved[name] for name in dialled - config.peers.keys()}
        peers = self.home.peers(config) | unsaved
        if network and listen != self._listening:
            try:
                self.bound = self.loop.sockets.listen(listen, self._door)
            except OSError as error:
                fix = "Choose another with --listen." if self.guest_inbox else "Choose another."
                raise XferError(f"cannot listen on {listen}: {cause(error)}. {fix}") from None
            self._listening = listen
        self.config, self._is_networked, self._unsaved = config, network, unsaved
        self.node.configure(config, peers, watches)
        self._on_peers_changed()
        if config.inboxes or self.guest_inbox or self.node.sinks:
            self._open_inboxes()
        # Or a remembered key would be in force again once the peer is taken out of xfer.toml.
        self.home.forget(config.peers)

    def add_dials(self, dials: list[Dial]) -> None:
        """For the length of a send, to the sinks that the configuration does not name."""
        peers = dict(self.node.routes.peers)
        for dial in dials:
            before = peers.get(dial.peer)
            peer = structs.replace(
                before or Peer(dial.key, is_configured=False), address=dial.address
            )
            if peer != before:
                peers[dial.peer] = self._unsaved[dial.peer] = peer
            self._guest_dials.setdefault(dial.peer, []).append(dial)
        self.node.set_peers(peers)
        self._on_peers_changed()

    def remove_dials(self, dials: list[Dial]) -> None:
        for dial in dials:
            self._guest_dials[dial.peer].remove(dial)
        self._on_peers_changed()

    def advertise(self, address: Address) -> None:
        write_json(
            _memory_file(self.home), structs.replace(_recall(self.home), address=str(address))
        )

    def _on_peers_changed(self) -> None:
        peers = self.node.routes.peers
        self._door.admit(peers, takes_guests=self.guest_inbox is not None)
        dials = [each[-1] for each in self._guest_dials.values() if each]
        dials = [dial for dial in dials if dial.peer in peers and dial.key in peers[dial.peer].keys]
        for name, peer in peers.items():
            if peer.is_configured and peer.address and self._is_networked:
                refusal = f"it does not know this node's key. Add [peers.{self.home.name}] there"
                dial = Dial(name, peer.key, peer.address, {UNKNOWN_KEY: refusal}, insists=True)
                dials.append(structs.replace(dial, second_key=peer.second_key))
        self.loop.sockets.dial(dials, self.node.links)

    def _on_admitted(self, name: str, peer: Peer) -> None:
        self.node.set_peers(self.node.routes.peers | {name: peer})
        self._on_peers_changed()
        self.node.note(Admitted(name, keys.to_text(peer.key)))
        self.on_report(Report("note", f"admitted {name}"))

    def _remember(self, name: str) -> None:
        """Only a sink that has accepted us is worth remembering."""
        if any(dial.is_passing for dial in self._guest_dials.get(name, ())):
            return
        if peer := self._unsaved.pop(name, None):
            try:
                self.home.remember(name, peer)
            except OSError as error:
                self.on_report(Report("note", f"cannot remember {name}: {cause(error)}"))

    def _open_inboxes(self) -> None:
        from xfer.ledger.owners import Owners
        from xfer.sink.inbox import Inbox, InboxMissing
        from xfer.sink.sinks import Sinks

        home, node, memory = self.home, self.node, _recall(self.home)
        rules = [*self.config.inboxes.values(), *map(InboxRule, filter(None, [self.guest_inbox]))]
        inboxes = {rule.dir: Inbox(rule.dir, home.name, home.path, rule.conflict) for rule in rules}
        for rule in self.config.inboxes.values():
            inboxes[rule.dir].stages = tuple(stage.name for stage in rule.stages)
            inboxes[rule.dir].attributes = rule.attributes
        for given, inbox in inboxes.items():
            name = show(inbox.path)
            mount = show(next(p for p in (inbox.path, *inbox.path.parents) if os.path.ismount(p)))
            # Named on the command line, an inbox that was simply removed is made again.
            is_typed = given == self.guest_inbox
            is_lost = name in memory.mounts and not (is_typed and memory.mounts[name] == mount)
            try:
                if is_lost and not inbox.staging.parent.exists():
                    raise InboxMissing(inbox.path)
                inbox.create()
                memory.mounts[name] = mount
            except EXPECTED as error:
                text = str(error)
                if isinstance(error, OSError):
                    text = (
                        f"cannot use {name} as an inbox: {cause(error)}. Choose one you can write."
                    )
                if is_typed:
                    raise XferError(text) from None
                self.on_report(Report("note", text))
        if memory != _recall(home):
            write_json(_memory_file(home), memory)
        if node.sinks is None:
            owners = Owners.open(home.index, home.name, self.loop.keeper.log)
            node.sinks = Sinks(self.loop.keeper.ledger, owners, self.loop.clock, node.emit)

        def path_for(origin: str) -> Path | None:
            rule, peer = self.config.inboxes.get(origin), node.routes.peers.get(origin)
            given = rule.dir if rule else self.guest_inbox if peer and peer.is_admitted else None
            return inboxes[given].path if given in inboxes else None

        node.sinks.configure(list(inboxes.values()), path_for)


def last_address(home: Home) -> Address:
    address = _recall(home).address
    if not address:
        raise UsageError("this node has never listened. Run `xfer recv` first, or give --address.")
    return Address.parse(address)


def _memory_file(home: Home) -> Path:
    return home.path / "inboxes.json"


def _recall(home: Home) -> _Memory:
    file = _memory_file(home)
    return read_json(file, _Memory) if file.exists() else _Memory()
