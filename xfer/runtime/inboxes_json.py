"""Define and read `inboxes.json`, which holds a node's last address and its inboxes' mounts."""

from pathlib import Path

from msgspec import Struct

from bus.link.address import Address
from xfer.base.errors import UsageError
from xfer.config.home import Home, read_json


class LastRun(Struct):
    """What the file holds."""

    address: str = ""  # The address that senders should dial, for `xfer invite`.
    mounts: dict[str, str] = {}  # For each inbox, the mount point that it was on.


def file_in(home: Home) -> Path:
    return home.path / "inboxes.json"


def read(home: Home) -> LastRun:
    try:
        return read_json(file_in(home), LastRun)
    except FileNotFoundError:
        return LastRun()


def last_address(home: Home) -> Address:
    if not (address := read(home).address):
        raise UsageError("this node has never listened. Run `xfer recv` first, or give --address.")
    return Address.parse(address)
