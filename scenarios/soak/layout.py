"""The soak's network: summit > north or south > archive and mirror."""

from pathlib import Path

ORIGIN = "summit"
RELAYS = ("north", "south")
SINKS = ("archive", "mirror")
NODES = (ORIGIN, *RELAYS, *SINKS)
CONSUMED = "archive"  # A consumer empties this sink's inbox. The other sink keeps everything.

PORTS = {"north": 7001, "south": 7002, "archive": 7003, "mirror": 7004}
LINKS = [(ORIGIN, relay) for relay in RELAYS] + [(r, sink) for r in RELAYS for sink in SINKS]

WATCHED = f"{ORIGIN}/out"
SMALL_DISKS = {"north": 96 << 20, f"{CONSUMED}/disk": 128 << 20}


def inbox_of(sink: str) -> str:
    return f"{sink}/disk/in"


def configurations() -> dict[str, str]:
    directory = Path(__file__).with_name("network")
    return {name: (directory / f"{name}.toml").read_text() for name in NODES}
