"""Run a node for the length of one send."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import structs

from bus import keys
from bus.errors import BusError
from bus.link.connections import UNKNOWN_KEY, USED_INVITATION, Address
from bus.link.dialler import Dial
from xfer.actions import Report, Work, ignore
from xfer.config import Peer
from xfer.errors import UsageError, XferError, show
from xfer.home import Home
from xfer.invitations import Invitation
from xfer.runtime.loop import Loop
from xfer.source.job import Job, Tally
from xfer.source.scan import measure

_NEW_INVITATION = "Get a new one with `xfer invite` there"


def dials_for(home: Home, targets: Sequence[str]) -> list[Dial]:
    """One for each sink, sorted. A target is an invitation, or the name of a remembered sink."""
    known = home.peers().known
    dials: dict[str, Dial] = {}
    for target in targets:
        dial = _by_invitation(home, known, target) if "/" in target else _by_name(known, target)
        if dials.setdefault(dial.peer, dial).key != dial.key:
            raise UsageError(f"two sinks are called {dial.peer}. Rename one with `xfer init NAME`.")
    return [dials[name] for name in sorted(dials)]


class Send:
    def __init__(
        self, home: Home, job: Job, dials: list[Dial], on_report: Callable[[Report], None]
    ) -> None:
        self._home, self._job = home, job
        self._loop = loop = Loop(home, on_report)
        self._unsaved: dict[str, Peer] = {}
        self.total_bytes: int | None = None
        for dial in dials:
            before = loop.peers.known.get(dial.peer)
            peer = structs.replace(
                before or Peer(keys.to_text(dial.key)), address=str(dial.address)
            )
            loop.peers.known[dial.peer] = peer
            if peer != before:
                self._unsaved[dial.peer] = peer
            loop.sockets.dial(dial)
        loop.node.on_link_up = self._remember
        self.tally: Tally = loop.node.send(job)

    def measure(self) -> None:
        """Set `total_bytes` in time. The send itself never scans that far ahead."""
        work = partial(measure, self._job, bytes(self._home.path))
        self._loop.node.emit(Work("measure", work, partial(setattr, self, "total_bytes"), ignore))

    def run(self, on_tick: Callable[[], None]) -> int | None:
        """Returns the signal that stopped it, if one did."""
        self._loop.stop_on_signals()
        self._loop.run(lambda: self.tally.is_done, on_tick)
        return None if self.tally.is_done else self._loop.stopped_by

    def _remember(self, name: str) -> None:
        """Only a sink that has accepted us is worth remembering."""
        if peer := self._unsaved.pop(name, None):
            self._home.remember(name, peer)


def _by_name(known: dict[str, Peer], target: str) -> Dial:
    sinks = {name: peer for name, peer in known.items() if peer.address}
    name = target.strip()
    if name not in sinks:
        names = f"It knows {', '.join(sorted(sinks))}. " if sinks else ""
        # What is not a name may be most of an invitation, and so a secret.
        raise UsageError(
            f"this node knows no sink called {name[:63]!r}. {names}"
            "The first time, give --to the invitation that `xfer recv` prints."
        )
    try:
        key, address = keys.from_text(sinks[name].key), Address.parse(sinks[name].address)
    except BusError as error:
        raise XferError(f"what this node remembers of {name} is damaged: {error}") from None
    refusal = "it does not know this node's key. Get an invitation with `xfer invite` there"
    return Dial(name, key, address, {UNKNOWN_KEY: refusal})


def _by_invitation(home: Home, known: dict[str, Peer], target: str) -> Dial:
    invitation = Invitation.parse(target)
    name, key = invitation.name, invitation.key
    if key == home.key.public:
        raise UsageError("that invitation is this node's own. Send from another --home.")
    if name == home.name:
        raise XferError(f"this node and the sink are both called {name}. Run `xfer init NEW-NAME`.")
    if name in known and known[name].key != keys.to_text(key):
        raise XferError(
            f"this node remembers another key for {name}. "
            f"If that sink was set up anew, delete {show(home.peer_file(name))} and run again."
        )
    unknown = "it does not know that invitation"
    used = "that invitation is spent: it has admitted another sender"
    if time.time() >= invitation.expires_s:
        unknown = used = "that invitation has expired"
    refusals = {
        UNKNOWN_KEY: f"{unknown}. {_NEW_INVITATION}",
        USED_INVITATION: f"{used}. {_NEW_INVITATION}",
    }
    return Dial(name, key, invitation.address, refusals, invitation.joining_key(), name in known)
