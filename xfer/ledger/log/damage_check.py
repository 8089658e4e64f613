"""Find the damage in a home's log without reading all of it.

A stream is read only if its file has changed since it was last known to be sound. Decay that
leaves no trace in a file's status is found by whoever reads that part, and by the node's scrub.
"""

from collections.abc import Container
from pathlib import Path

from bus.signed_streams import Chain
from xfer.ledger.log.damaged_ranges import AcceptedLosses, Gap, LogDamaged
from xfer.ledger.log.log_files import LogFiles

Stream = tuple[Chain, str]

# A command reads this much of the streams that have no recorded length, as in a log that an
# earlier version wrote. A node reads them all, once.
_UNRECORDED_BYTES = 2 << 20


def streams_of(log: LogFiles) -> list[Stream]:
    return [(chain, stream) for chain in log.chains() for stream in log.streams(chain)]


def find_gaps(log: LogFiles, regardless: Container[Stream] = ()) -> list[Gap]:
    """Verify the changed streams, and those in `regardless`. This is for the running node."""
    changed = (s for s in streams_of(log) if s in regardless or not log.is_unchanged(*s))
    return [gap for stream in changed for gap in log.verify(*stream)]


def gaps_in(home: Path) -> list[Gap]:
    """The unaccepted gaps, for a command. It writes nothing, so a node may be running."""
    log, budget, found = LogFiles(home / "log", is_writable=False), _UNRECORDED_BYTES, []
    for chain, stream in streams_of(log):
        if not log.recorded(chain).of(stream).size:
            if budget <= 0:
                continue
            budget -= log.size(chain, stream)
        if not log.is_unchanged(chain, stream):
            found += log.verify(chain, stream)
    return log.unaccepted(found)


def require_sound(home: Path) -> None:
    if gaps := gaps_in(home):
        raise LogDamaged(gaps)


def accept_loss(home: Path) -> list[Gap]:
    """Give up every damaged part, and return those. A running node notices within seconds."""
    log = LogFiles(home / "log", is_writable=False)
    gaps = log.unaccepted(find_gaps(log))
    if gaps:
        AcceptedLosses(home / "log").add(gaps)
    return gaps
