"""Decide who may connect to a listening node: its peers, and one sender for each invitation.

Invitations are files in the home, so that `xfer invite` works beside a running node.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import Struct, structs

from bus import keys
from bus.errors import BusError
from bus.link.address import Address
from bus.link.socket_options import UNKNOWN_KEY, USED_INVITATION
from bus.names import is_node
from xfer.base.errors import XferError, cause
from xfer.config.home import Home, read_json, write_json
from xfer.config.invitations import Invitation
from xfer.config.model import Peer
from xfer.ledger.fold import Ledger

_FORGET_AFTER_S = 7 * 86400
_curve_key = cache(keys.curve_public)  # Each admission converts the keys of all peers again.

OnAdmitted = Callable[[str, Peer], None]


class _Issued(Struct):
    """The file of one invitation. `admitted` names the sender that has spent it."""

    expires_s: int
    admitted: str = ""


class AdmissionControl:
    """Answers the listener's questions about keys, and owns the spending of invitations."""

    def __init__(self, home: Home, ledger: Ledger, on_admitted: OnAdmitted) -> None:
        self._home, self._ledger, self._on_admitted = home, ledger, on_admitted
        self._peers: dict[str, Peer] = {}
        self._names: dict[bytes, str] = {}
        self._takes_guests = False

    def admit(self, peers: dict[str, Peer], takes_guests: bool) -> None:
        self._peers, self._takes_guests = peers, takes_guests
        self._names = {
            _curve_key(key): name
            for name, peer in peers.items()
            if peer.is_configured or (peer.is_admitted and takes_guests)
            for key in peer.keys
        }

    def peer_with(self, curve_key: bytes) -> str | None:
        return self._names.get(curve_key)

    def refusal_of(self, curve_key: bytes) -> int | None:
        if not self._takes_guests:
            return UNKNOWN_KEY
        try:
            issued = read_json(_file(self._home, curve_key), _Issued)
        except (OSError, XferError):
            return UNKNOWN_KEY
        return USED_INVITATION if issued.admitted or time.time() >= issued.expires_s else None

    def join(self, curve_key: bytes, name: str, key: bytes) -> None:
        """Spend an invitation to admit a sender. The sender is shown any BusError's text."""
        if self.refusal_of(curve_key):
            if self._has_admitted(curve_key, name, key):
                return  # The same sender asks again, because we were slow to answer.
            raise BusError("that invitation is spent or has expired. Get a new one")
        if not is_node(name):
            raise BusError("its name is not a valid one")
        keys.curve_public(key)
        # Case is ignored, because names become file names, and some file systems ignore it.
        for other, peer in [*self._peers.items(), *self._heard_of(), (self._home.name, Peer(b""))]:
            if other.lower() == name.lower() and (other, peer.key) != (name, key):
                raise BusError(f"another node is called {name} there. Run `xfer init NEW-NAME`")
            if key in peer.keys and other != name:
                raise BusError(f"this node's key is known there as {other}. Use that name")
        known = self._peers.get(name, Peer(key, is_configured=False))
        peer = structs.replace(known, is_admitted=True)
        file = _file(self._home, curve_key)
        try:
            # Spend the invitation first, so that a crash cannot let it admit a second sender.
            write_json(file, structs.replace(read_json(file, _Issued), admitted=name))
            if not peer.is_configured:
                self._home.remember(name, peer)
        except (OSError, XferError) as error:
            raise BusError(f"it cannot write to its home: {cause(error)}") from None
        self._on_admitted(name, peer)

    def _heard_of(self) -> Iterator[tuple[str, Peer]]:
        """The nodes known only through relays, whose names are taken. A forgotten peer's is not."""
        for chain, key in self._ledger.keys.items():
            author, origin = chain.author, chain.topic.origin
            if origin in self._peers and not self._peers[origin].is_configured:
                continue  # A guest could make up any number of names.
            carriers = self._ledger.carriers.get(chain.topic, {})
            is_relayed = any(came and name != author for name, came in carriers.items())
            is_far = is_relayed if author == origin else origin != self._home.name
            if is_far and author not in self._peers:
                yield author, Peer(key)

    def _has_admitted(self, curve_key: bytes, name: str, key: bytes) -> bool:
        with suppress(OSError, XferError):
            is_its_own = read_json(_file(self._home, curve_key), _Issued).admitted == name
            return is_its_own and name in self._peers and self._peers[name].key == key
        return False


def invite(home: Home, address: Address, lifetime_s: float) -> Invitation:
    expires_s = math.ceil(time.time() + lifetime_s) if lifetime_s else int(time.time())
    invitation = Invitation.new(home.name, address, home.key.public, expires_s)
    file = _file(home, keys.curve_public(invitation.joining_key().public))
    for old in file.parent.glob("*.json"):
        with suppress(OSError, XferError):
            if read_json(old, _Issued).expires_s < time.time() - _FORGET_AFTER_S:
                old.unlink()
    write_json(file, _Issued(expires_s))
    return invitation


def _file(home: Home, curve_key: bytes) -> Path:
    return home.path / "invitations" / f"{keys.to_text(curve_key)}.json"
