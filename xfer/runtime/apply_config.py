"""Put a configuration in force for a node: its peers, whom it dials and admits, and its inboxes."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from bus import keys
from bus.link.address import Address
from bus.link.dialler import Dial
from bus.link.socket_options import UNKNOWN_KEY
from xfer.base.actions import OnReport, Report
from xfer.base.errors import EXPECTED, UsageError, XferError, cause, show
from xfer.config.home import Home
from xfer.config.model import Config, Peer
from xfer.formats.events import Admitted
from xfer.runtime.admission import AdmissionControl
from xfer.runtime.event_loop import EventLoop

if TYPE_CHECKING:
    from xfer.observe.status.collector import StatusCollector
    from xfer.runtime.inbox_setup import InboxSetup
    from xfer.sink.pipeline.scheduler import PipelineScheduler


class NodeRuntime:
    """Owns a node's event loop, the address on which it listens, and the list of whom it dials.

    Only the code that starts a node or a task holds this. That hands other parts what they need.
    """

    def __init__(
        self,
        home: Home,
        on_report: OnReport,
        guest_inbox: Path | None = None,
        pipeline: "Callable[[], PipelineScheduler | None]" = lambda: None,
    ) -> None:
        """The caller holds the home's lock. `guest_inbox` is for senders that were invited."""
        self.home, self.guest_inbox = home, guest_inbox
        self._on_report, self._pipeline = on_report, pipeline
        self.loop = EventLoop(home, on_report, self._remember_sink)
        self.node = self.loop.node
        self.bound: Address | None = None
        self._admission = AdmissionControl(home, self.node.ledger_store.ledger, self._on_admitted)
        self._listening: Address | None = None
        # Each task's dials to the sinks that the configuration does not name. The last one counts.
        self._task_dials: dict[str, list[Dial]] = {}
        self._unsaved: dict[str, Peer] = {}  # Those sinks, until the home remembers them.
        self._is_networked = False

    @cached_property
    def status_collector(self) -> "StatusCollector":
        from xfer.observe.status.collector import StatusCollector  # A one-off send does without.

        collector = StatusCollector(self.node, self.guest_inbox, self._pipeline)
        # This comes before the control server's call, which then sends the answer in the same turn.
        self.loop.after_each_turn.insert(0, collector.answer_if_ready)
        return collector

    @cached_property
    def _inbox_setup(self) -> "InboxSetup":
        from xfer.runtime.inbox_setup import InboxSetup

        return InboxSetup(self.loop, self.guest_inbox, self._on_report)

    def apply(self, config: Config, watches: bool, network: bool, listen: Address | None) -> None:
        """Put the first configuration in force."""
        self.prepare(config, watches, network, listen)()

    def prepare(
        self, config: Config, watches: bool, network: bool, listen: Address | None
    ) -> Callable[[], None]:
        """Do all that can refuse a configuration, and return the call that puts it in force.

        If this raises, nothing has changed. Otherwise the caller must make that call at once. The
        call reports what goes wrong and does not raise, unless `xfer recv` cannot create its inbox
        at its start.
        """
        if config.name != self.home.name:
            raise UsageError("a running node cannot change its name. Stop it first.")
        dialled = self._unsaved.keys() & {name for name, each in self._task_dials.items() if each}
        unsaved = {name: self._unsaved[name] for name in dialled - config.peers.keys()}
        peers = self.home.peers(config) | unsaved
        if watches and config.watches:
            from xfer.ledger.indexes import sqlite_file

            sqlite_file.check_library()
        has_inboxes = config.inboxes or self.guest_inbox or self.node.sinks
        open_inboxes = self._inbox_setup.prepare(config) if has_inboxes else None
        if network and listen != self._listening:
            self._listen(listen)  # This comes last, because no other step has an effect.

        def put_in_force() -> None:
            self._is_networked, self._unsaved = network, unsaved
            self.node.configure(config, peers, watches)
            self._on_peers_changed()
            if open_inboxes:
                open_inboxes()
            self._forget_configured_peers()
            if watches:
                self._remember_watched()

        return put_in_force

    def _remember_watched(self) -> None:
        try:
            self.home.remember_watched(self.node.config.watches)
        except EXPECTED as error:
            text = f"cannot note where the watches' symlinks lead: {cause(error)}"
            self._on_report(Report("note", text))

    def _listen(self, address: Address | None) -> None:
        try:
            self.bound = self.loop.sockets.listen(address, self._admission)
        except OSError as error:
            fix = "Choose another with --listen." if self.guest_inbox else "Choose another."
            raise XferError(f"cannot listen on {address}: {cause(error)}. {fix}") from None
        self._listening = address

    def _forget_configured_peers(self) -> None:
        """Delete their remembered keys, which would count again if they left xfer.toml."""
        for name in self.node.config.peers:
            try:
                self.home.forget([name])
            except OSError as error:
                problem = f"cannot delete {show(self.home.peer_file(name))}: {cause(error)}"
                risk = f"its key will be admitted once {name} is taken out of xfer.toml"
                self._on_report(Report("note", f"{problem}. Delete it, or {risk}."))

    def add_dials(self, dials: list[Dial]) -> None:
        """Dial sinks that the configuration does not name, until their task removes the dials."""
        peers = dict(self.node.routes.peers)
        for dial in dials:
            before = peers.get(dial.peer)
            known = before or Peer(dial.key, is_configured=False)
            peer = structs.replace(known, address=dial.address)
            if peer != before:
                peers[dial.peer] = self._unsaved[dial.peer] = peer
            self._task_dials.setdefault(dial.peer, []).append(dial)
        self.node.set_peers(peers)
        self._on_peers_changed()

    def remove_dials(self, dials: list[Dial]) -> None:
        for dial in dials:
            self._task_dials[dial.peer].remove(dial)
        self._on_peers_changed()

    def _on_peers_changed(self) -> None:
        peers = self.node.routes.peers
        self._admission.admit(peers, takes_guests=self.guest_inbox is not None)
        dials = [each[-1] for each in self._task_dials.values() if each]
        dials = [dial for dial in dials if dial.peer in peers and dial.key in peers[dial.peer].keys]
        for name, peer in peers.items():
            if peer.is_configured and peer.address and self._is_networked:
                refusal = f"it does not know this node's key. Add [peers.{self.home.name}] there"
                dial = Dial(name, peer.key, peer.address, {UNKNOWN_KEY: refusal})
                dial = structs.replace(dial, second_key=peer.second_key, retries_refusal=True)
                dials.append(dial)
        self.loop.sockets.dial(dials)

    def _on_admitted(self, name: str, peer: Peer) -> None:
        self.node.set_peers(self.node.routes.peers | {name: peer})
        self._on_peers_changed()
        self.node.note(Admitted(name, keys.to_text(peer.key)))
        self._on_report(Report("note", f"admitted {name}"))

    def _remember_sink(self, name: str) -> None:
        """Store a sink in the home once its link is up, which shows that it accepts this node."""
        if any(dial.is_temporary for dial in self._task_dials.get(name, ())):
            return
        if peer := self._unsaved.pop(name, None):
            try:
                self.home.remember(name, peer)
            except OSError as error:
                self._on_report(Report("note", f"cannot remember {name}: {cause(error)}"))
