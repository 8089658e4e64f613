"""A saved ledger, so that a start folds only the log's newest events.

It is only an index. If it is missing, damaged or ahead of the log, the whole log is folded.
"""

from collections.abc import Container
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path

import msgspec

from bus.streams import Batch, Chain, Position, Topic
from xfer.base.ranges import Ranges
from xfer.formats.events import Receipt, Received
from xfer.fs import durable
from xfer.ledger.fold import Ledger, events_in
from xfer.ledger.log.gaps import Gap
from xfer.ledger.log.log_files import LogFiles
from xfer.ledger.log.topic_directories import is_identified

_FILE = "ledger.7"  # A change of form takes a new number, and so a fresh fold.


def encode(ledger: Ledger) -> bytes:
    return msgspec.msgpack.encode(ledger, enc_hook=str)


def save(index: Path, encoded: bytes) -> None:
    with suppress(OSError):
        index.mkdir(exist_ok=True)
        durable.write_file(index / _FILE, sha256(encoded).digest() + encoded, synced=False)


def load(
    node: str, index: Path, log: LogFiles, open_now: Container[str] = ()
) -> tuple[Ledger, list[Gap]]:
    """The ledger, and the gaps whose events it lacks, unless their loss is accepted."""
    ledger, gaps = _read(index) or Ledger(node), []
    if ledger.node != node or not all(log.holds(*item) for item in ledger.positions.items()):
        ledger = Ledger(node)
    log.rooted.update(ledger.positions)

    @lru_cache(maxsize=1)
    def received_on(topic: Topic) -> set[str]:
        chain = Chain(topic, node)
        parts = log.parts_after(chain, ledger.positions.get(chain, Position()))
        said = (event for part in parts if isinstance(part, Batch) for event in events_in(part))
        return {event.shipment for event in said if isinstance(event, Received | Receipt)}

    def was_open(topic: Topic, shipment: str) -> bool:
        """A replay goes topic by topic, so it may spend an allowance sooner than the node did.

        To leave out a shipment that this node has received would have it delivered again.
        """
        return shipment in open_now or shipment in received_on(topic)

    for chain in log.chains(known=ledger.positions):
        tail: list[Batch] = []
        for part in log.parts_after(chain, ledger.positions.get(chain, Position())):
            # No stream is begun before the one before it is synced, and a gap was synced once.
            if part.start.offset == 0 or isinstance(part, Gap):
                tail = []
            if isinstance(part, Gap):
                gaps.append(part)
                if is_identified(chain.topic):
                    ledger.positions[chain] = part.end
            else:
                tail.append(part)
                ledger.fold(part, partial(was_open, chain.topic))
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
