"""A saved ledger, so that a start folds only the log's newest events.

It is only an index. If it is missing, damaged or ahead of the log, the whole log is folded.
"""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from bus.streams import Batch, Position
from xfer import durable
from xfer.ledger.fold import Ledger
from xfer.ledger.gaps import Gap
from xfer.ledger.logfiles import LogFiles
from xfer.ranges import Ranges

_FILE = "ledger.7"  # A change of form takes a new number, and so a fresh fold.


def encode(ledger: Ledger) -> bytes:
    return msgspec.msgpack.encode(ledger, enc_hook=str)


def save(index: Path, encoded: bytes) -> None:
    with suppress(OSError):
        index.mkdir(exist_ok=True)
        durable.write_file(index / _FILE, sha256(encoded).digest() + encoded, synced=False)


def load(node: str, index: Path, log: LogFiles) -> tuple[Ledger, list[Gap]]:
    """The ledger, and the gaps whose events it lacks, unless their loss is accepted."""
    ledger, gaps = _read(index) or Ledger(node), []
    if ledger.node != node or not all(log.holds(*item) for item in ledger.positions.items()):
        ledger = Ledger(node)
    log.rooted.update(ledger.positions)
    for chain in log.chains(known=ledger.positions):
        tail: list[Batch] = []
        for part in log.parts_after(chain, ledger.positions.get(chain, Position())):
            # No stream is begun before the one before it is synced, and a gap was synced once.
            if part.start.offset == 0 or isinstance(part, Gap):
                tail = []
            if isinstance(part, Gap):
                gaps.append(part)
                ledger.positions[chain] = part.end
            else:
                tail.append(part)
                ledger.fold(part)
        # After a kill it is visible, but need not be durable. Nor would a sync alone make it so:
        # after one has failed, Linux takes the lost pages for written.
        log.append(tail)
    return ledger, log.unaccepted(gaps)


def _read(index: Path) -> Ledger | None:
    with suppress(OSError, msgspec.DecodeError):
        saved = (index / _FILE).read_bytes()
        if sha256(saved[32:]).digest() == saved[:32]:
            return msgspec.msgpack.decode(
                saved[32:], type=Ledger, dec_hook=lambda _, text: Ranges.parse(text)
            )
    return None
