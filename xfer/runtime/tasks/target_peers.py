"""Work out which peers a request means: the sinks that `--to` names, or a carried disk's peer."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from bus.link.dialler import Dial
from bus.link.socket_options import UNKNOWN_KEY, USED_INVITATION
from bus.names import is_node
from xfer.base.errors import UsageError, XferError, show
from xfer.config.home import Home
from xfer.config.invitations import Invitation
from xfer.config.model import Config, Peer
from xfer.runtime.control.requests import TemporarySink

_BEFORE_SECRET = 51  # The characters of an invitation's token that come before its secret.


def dials_for(
    home: Home, peers: dict[str, Peer], targets: Sequence[str | TemporarySink]
) -> tuple[tuple[str, ...], list[Dial]]:
    """The sinks' names, sorted, and how to reach those that the configuration does not name."""
    keys: dict[str, bytes] = {}
    dials: dict[str, Dial] = {}
    for target in targets:
        if isinstance(target, TemporarySink):
            dial: Dial | None = _by_ssh(peers, target)
        else:
            dial = _by_invitation(home, peers, target) if "/" in target else _by_name(peers, target)
        name = dial.peer if dial else str(target).strip()
        key = dial.key if dial else peers[name].key
        if keys.setdefault(name, key) != key:
            raise UsageError(f"two sinks are called {name}. Rename one with `xfer init NAME`.")
        if dial and not (name in peers and peers[name].is_configured):
            dials.setdefault(name, dial)
    return tuple(sorted(keys)), list(dials.values())


def _by_ssh(known: dict[str, Peer], met: TemporarySink) -> Dial:
    """A receiver that ssh has started chooses its own name, and must not take another peer's."""
    if not is_node(met.name) or (met.name in known and known[met.name].key != met.key):
        raise XferError(f"the receiver started by ssh cannot be called {met.name[:63]!r} here.")
    refusals = {UNKNOWN_KEY: "it does not know this node's key"}
    return Dial(met.name, met.key, met.address, refusals, is_temporary=True)


def _by_name(peers: dict[str, Peer], target: str) -> Dial | None:
    sinks = {name: peer for name, peer in peers.items() if peer.address or peer.is_configured}
    name = target.strip()
    if name not in sinks:
        names = f"It knows {', '.join(sorted(sinks))}. " if sinks else ""
        fix = "The first time, give --to the invitation that `xfer recv` prints."
        # The name may be part of an invitation, so it is cut off where the secret would begin.
        raise UsageError(f"this node knows no sink called {name[:_BEFORE_SECRET]!r}. {names}{fix}")
    refusal = "it does not know this node's key. Get an invitation with `xfer invite` there"
    peer = sinks[name]
    return Dial(name, peer.key, peer.address, {UNKNOWN_KEY: refusal}) if peer.address else None


def _by_invitation(home: Home, known: dict[str, Peer], target: str) -> Dial:
    if re.match(r"[\w.@-]+:(?!//)", target) and not target.lower().startswith("xfer:"):
        raise UsageError("to send through ssh, write ssh://HOST/DIR or ssh://HOST/~/DIR.")
    invitation = Invitation.parse(target)
    name, key = invitation.name, invitation.key
    if key == home.key.public:
        raise UsageError("that invitation is this node's own. Send from another --home.")
    if name == home.name:
        raise XferError(f"this node and the sink are both called {name}. Run `xfer init NEW-NAME`.")
    if name in known and known[name].key != key:
        fix = f"If that sink was set up anew, delete {show(home.peer_file(name))} and run again."
        raise XferError(f"this node remembers another key for {name}. {fix}")
    unknown = "it does not know that invitation"
    used = "that invitation is spent: it has admitted another sender"
    if time.time() >= invitation.expires_s:
        unknown = used = "that invitation has expired"
    advice = "Get a new one with `xfer invite` there"
    refusals = {UNKNOWN_KEY: f"{unknown}. {advice}", USED_INVITATION: f"{used}. {advice}"}
    return Dial(name, key, invitation.address, refusals, invitation.joining_key(), name in known)


def disk_peer(config: Config, directory: Path, chosen: str) -> str:
    """The peer that was chosen, or else the one that loaded the disk, or else the only one."""
    from xfer.transport.links.carried_disk_format import DiskDirectory

    if not directory.is_dir():
        raise XferError(f"{show(directory)} is not a directory. Mount the disk, and give its path.")
    names = [name for name, peer in config.peers.items() if peer.disk]
    if not names or (chosen and chosen not in names):
        who = f"[peers.{chosen or 'NAME'}]"
        raise UsageError(f"no such peer is reached by disk. Add `disk = true` under {who}.")
    senders = [name for name in names if DiskDirectory(directory, name, config.name).path.exists()]
    candidates = [chosen] if chosen else senders or names
    if len(candidates) > 1:
        choices = " or ".join(candidates)
        raise UsageError(f"this disk could be for {choices}. Say which with --peer.")
    return candidates[0]
