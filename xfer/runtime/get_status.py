"""Get a home's status: from its running node, or else from the last one that was saved.

This changes nothing in the home, and imports little so that `xfer status` starts quickly.
"""

import os
import time
from pathlib import Path

import msgspec
from msgspec import structs

from xfer.base.errors import XferError, cause, show
from xfer.observe.status.snapshot import Snapshot
from xfer.runtime.control import client
from xfer.runtime.control.client import StatusAnswer, StatusRequest

_PATIENCE_S = 10.0


def status(home: Path) -> Snapshot:
    try:
        has_socket = (home / "control" / "socket").exists()
    except PermissionError:
        raise XferError(f"{show(home)} is another user's. Run this as that user.") from None
    if not (has_socket or (home / "xfer.toml").exists()):
        raise XferError(f"there is no node in {show(home)}. Choose one with --home or XFER_HOME.")
    connection = client.connect(home) if has_socket else None
    if connection is None:
        return _last_saved(home, "stopped")
    connection.settimeout(_PATIENCE_S)
    try:
        answer = client.follow(connection, StatusRequest(), StatusAnswer, lambda _: None)
    except client.OtherVersion:
        return _last_saved(home, "incompatible")
    except (XferError, TimeoutError):
        answer = None
    if answer:
        return msgspec.json.decode(answer.snapshot, type=Snapshot)
    return _last_saved(home, "unresponsive" if client.is_running(home) else "stopped")


def _last_saved(home: Path, state: str) -> Snapshot:
    """The node's last saved status, with the disks and the log checked now."""
    from xfer.config import config_file
    from xfer.ledger.log import damage_check, damaged_ranges
    from xfer.observe.status import disks, findings

    home = Path(os.path.realpath(home))
    config, last = config_file.load(home / "xfer.toml"), Snapshot.saved_in(home / "index")
    limits = config.limits
    if limits.running is None:
        is_carried = bool(config.peers) and all(peer.disk for peer in config.peers.values())
        has_work = bool(last or config.watches or config.inboxes or config.listen)
        limits = structs.replace(limits, running=has_work and not is_carried)
    snapshot = last or Snapshot(config.name, time.time_ns() // 1000)
    snapshot.node, snapshot.state, snapshot.log_trouble = config.name, state, ""
    snapshot.disks = disks.read_disks(disks.places(bytes(home), config))
    try:
        snapshot.log_damage = damaged_ranges.describe(damage_check.gaps_in(home))
    except OSError as error:
        snapshot.log_damage = f"it cannot be checked: {cause(error)}"
    for peer in snapshot.peers:
        peer.state = {"up": "down", "reachable": "unreachable"}.get(peer.state, peer.state)
        peer.send_rate = peer.receive_rate = 0.0
    snapshot.findings = findings.of(snapshot, limits)
    return snapshot
