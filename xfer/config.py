"""`xfer.toml`, and the peers that a node knows."""

import tomllib
from pathlib import Path

import msgspec
from msgspec import Struct

from bus import keys
from bus.names import is_node
from bus.streams import Chain
from xfer.errors import UsageError, show


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    name: str


class Peer(Struct, frozen=True, omit_defaults=True):
    key: str
    address: str = ""  # Known if we have sent to it.
    admitted: bool = False  # It came by our invitation, and may deliver here.


class Peers:
    """Whom this node knows, and who may hear what on the bus."""

    def __init__(self, known: dict[str, Peer]) -> None:
        self.known = known

    def key_of(self, node: str) -> bytes | None:
        return keys.from_text(self.known[node].key) if node in self.known else None

    def may_deliver(self, node: str) -> bool:
        return node in self.known and self.known[node].admitted

    def reaches(self, chain: Chain, node: str) -> bool:
        origin, sinks = chain.topic.origin, chain.topic.sinks
        if chain.author == origin:
            return node == origin or node in sinks
        # Sinks need not know each other's keys, so a sink's events go to the origin alone.
        return chain.author in sinks and node in (origin, chain.author)


def check_name(name: str) -> str:
    if not is_node(name):
        raise UsageError(
            f"{name!r} cannot name a node. Use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return name


def load(path: Path) -> Config:
    try:
        config = msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), Config)
        check_name(config.name)
    except (ValueError, msgspec.ValidationError, UsageError) as error:
        raise UsageError(f"{show(path)}: {str(error).rstrip('.')}. Correct that file.") from None
    return config
