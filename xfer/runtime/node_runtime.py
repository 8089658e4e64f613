"""A home at work: its node with its configuration in force, its sockets, and its inboxes."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from bus import keys
from bus.link.address import Address
from bus.link.connections import UNKNOWN_KEY
from bus.link.dialler import Dial
from xfer.base.actions import Report
from xfer.base.errors import EXPECTED, UsageError, XferError, cause, show
from xfer.config.home import Home, read_json, write_json
from xfer.config.model import Config, InboxRule, Peer, Watch
from xfer.formats.events import Admitted
from xfer.runtime.admission import AdmissionControl
from xfer.runtime.event_loop import EventLoop

if TYPE_CHECKING:
    from xfer.ledger.indexes.path_owners import PathOwnersIndex
    from xfer.observe.status.collector import StatusCollector
    from xfer.sink.pipeline.scheduler import PipelineScheduler
    from xfer.sink.stores.directory.inbox import Inbox


class _Memory(Struct):
    """What one run leaves for the next, and for `invite`."""

    address: str = ""
    mounts: dict[str, str] = {}  # For each inbox, the mount point that it was on.


class NodeRuntime:
    def __init__(self, home: Home, on_report: Callable[[Report], None]) -> None:
        """The caller holds the home's lock."""
        self.home, self.on_report = home, on_report
        self.loop = EventLoop(home, on_report)
        self.node = self.loop.node
        self.config = home.config
        self.bound: Address | None = None
        self.guest_inbox: Path | None = None  # For the senders that invitations admit.
        self.reload: Callable[[], None] = lambda: None  # A standing node's.
        self.pipeline: PipelineScheduler | None = (
            None  # A standing node's, if it has or had stages.
        )
        self._admission = AdmissionControl(home, self.loop.ledger_store.ledger, self._on_admitted)
        self._listening: Address | None = None
        self._guest_dials: dict[str, list[Dial]] = {}
        self._unsaved: dict[str, Peer] = {}
        self._is_networked = False
        self._owners: PathOwnersIndex | None = None
        self.node.links.on_up = self._remember

    @cached_property
    def status_collector(self) -> "StatusCollector":
        from xfer.observe.status.collector import StatusCollector  # A one-off send does without.

        return StatusCollector(self)

    def apply(self, config: Config, watches: bool, network: bool, listen: Address | None) -> None:
        """Put the first configuration in force."""
        self.prepare(config, watches, network, listen)()

    def prepare(
        self, config: Config, watches: bool, network: bool, listen: Address | None
    ) -> Callable[[], None]:
        """Do all that can refuse a configuration, and return the call that puts it in force.

        If this raises, nothing has changed. Otherwise the caller must make that call at once.
        """
        if config.name != self.home.name:
            raise UsageError("a running node cannot change its name. Stop it first.")
        dialled = self._unsaved.keys() & {name for name, each in self._guest_dials.items() if each}
        unsaved = {name: self._unsaved[name] for name in dialled - config.peers.keys()}
        peers = self.home.peers(config) | unsaved
        if watches and config.watches:
            from xfer.ledger.indexes import sqlite_file

            sqlite_file.check_library()
        has_inboxes = config.inboxes or self.guest_inbox or self.node.sinks
        open_inboxes = self._prepare_inboxes(config) if has_inboxes else None
        if network and listen != self._listening:
            self._listen(listen)  # It comes last, because it is the one step that has an effect.

        def put_in_force() -> None:
            self.config, self._is_networked, self._unsaved = config, network, unsaved
            self.node.configure(config, peers, watches)
            self._on_peers_changed()
            if open_inboxes:
                open_inboxes()
            self._forget_configured_peers()
            if watches:
                self._remember_watched()

        return put_in_force

    def set_watches(self, watches: tuple[Watch, ...]) -> None:
        """Change only which directories are watched. If this raises, nothing has changed."""
        self.home.remember_watched(watches)
        self.config = structs.replace(self.config, watches=watches)
        self.node.set_watches(watches)

    def _remember_watched(self) -> None:
        try:
            self.home.remember_watched(self.config.watches)
        except EXPECTED as error:
            text = f"cannot note where the watches' symlinks lead: {cause(error)}"
            self.on_report(Report("note", text))

    def _listen(self, address: Address | None) -> None:
        try:
            self.bound = self.loop.sockets.listen(address, self._admission)
        except OSError as error:
            fix = "Choose another with --listen." if self.guest_inbox else "Choose another."
            raise XferError(f"cannot listen on {address}: {cause(error)}. {fix}") from None
        self._listening = address

    def _forget_configured_peers(self) -> None:
        """A remembered key would be in force again once its peer is taken out of xfer.toml."""
        for name in self.config.peers:
            try:
                self.home.forget([name])
            except OSError as error:
                text = (
                    f"cannot delete {show(self.home.peer_file(name))}: {cause(error)}. Delete it, "
                    f"or its key will be admitted once {name} is taken out of xfer.toml."
                )
                self.on_report(Report("note", text))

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
        self._admission.admit(peers, takes_guests=self.guest_inbox is not None)
        dials = [each[-1] for each in self._guest_dials.values() if each]
        dials = [dial for dial in dials if dial.peer in peers and dial.key in peers[dial.peer].keys]
        for name, peer in peers.items():
            if peer.is_configured and peer.address and self._is_networked:
                refusal = f"it does not know this node's key. Add [peers.{self.home.name}] there"
                dial = Dial(
                    name, peer.key, peer.address, {UNKNOWN_KEY: refusal}, retries_refusal=True
                )
                dials.append(structs.replace(dial, second_key=peer.second_key))
        self.loop.sockets.dial(dials)

    def _on_admitted(self, name: str, peer: Peer) -> None:
        self.node.set_peers(self.node.routes.peers | {name: peer})
        self._on_peers_changed()
        self.node.note(Admitted(name, keys.to_text(peer.key)))
        self.on_report(Report("note", f"admitted {name}"))

    def _remember(self, name: str) -> None:
        """Only a sink that has accepted us is worth remembering."""
        if any(dial.is_temporary for dial in self._guest_dials.get(name, ())):
            return
        if peer := self._unsaved.pop(name, None):
            try:
                self.home.remember(name, peer)
            except OSError as error:
                self.on_report(Report("note", f"cannot remember {name}: {cause(error)}"))

    def _prepare_inboxes(self, config: Config) -> Callable[[], None]:
        """Read all that the inboxes need, and return the call that opens them."""
        from xfer.ledger.indexes.path_owners import PathOwnersIndex
        from xfer.sink.stores.directory.inbox import Inbox

        home, memory = self.home, _recall(self.home)
        rules = [*config.inboxes.values(), *map(InboxRule, filter(None, [self.guest_inbox]))]
        inboxes = {rule.dir: Inbox(rule.dir, home.name, home.path, rule.conflict) for rule in rules}
        for rule in config.inboxes.values():
            inboxes[rule.dir].stages = tuple(stage.name for stage in rule.stages)
            inboxes[rule.dir].attributes = rule.attributes
        self._owners = self._owners or PathOwnersIndex.open(
            home.index, home.name, self.loop.ledger_store.log
        )
        return partial(self._open_inboxes, inboxes, memory, self._owners)

    def _open_inboxes(
        self, inboxes: "dict[Path, Inbox]", memory: _Memory, owners: "PathOwnersIndex"
    ) -> None:
        from xfer.sink.registry import SinkRegistry
        from xfer.sink.stores.directory.inbox import InboxMissing

        node, mounts_before = self.node, dict(memory.mounts)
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
                if is_typed and node.sinks is None:  # `recv` is starting, and has no other inbox.
                    raise XferError(text) from None
                self.on_report(Report("note", text))
        if memory.mounts != mounts_before:
            try:
                write_json(_memory_file(self.home), memory)
            except OSError as error:
                text = (
                    f"cannot write {show(_memory_file(self.home))}: {cause(error)}. Until a reload "
                    "can, a restart will not notice that a new inbox has lost its mount."
                )
                self.on_report(Report("note", text))
        if node.sinks is None:
            node.sinks = SinkRegistry(self.loop.ledger_store, owners, self.loop.clock, node.emit)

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
    try:
        return read_json(_memory_file(home), _Memory)
    except FileNotFoundError:
        return _Memory()
