"""Save and load the ledger, so that a start folds only the log's newest events.

If the checkpoint is missing, damaged or ahead of the log, the whole log is folded.
"""

from collections.abc import Container
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path

import msgspec

from bus.signed_streams import Batch, Chain, Position, Topic
from xfer.base.ranges import Ranges
from xfer.formats.events import Receipt, Received
from xfer.fs import durable
from xfer.ledger.fold import Ledger, events_in
from xfer.ledger.log.damaged_ranges import Gap
from xfer.ledger.log.log_files import LogFiles
from xfer.ledger.log.topic_directories import is_identified

_FILE = "ledger.8"  # A change of format takes a new number, which forces a fresh fold.
_DIGEST_BYTES = 32


def encode(ledger: Ledger) -> bytes:
    return msgspec.msgpack.encode(ledger, enc_hook=str)


def save(index: Path, encoded: bytes) -> None:
    with suppress(OSError):
        index.mkdir(exist_ok=True)
        durable.write_file(index / _FILE, sha256(encoded).digest() + encoded, synced=False)


def load(
    node: str, index: Path, log: LogFiles, open_now: Container[str] = ()
) -> tuple[Ledger, list[Gap]]:
    """Return the ledger, and the gaps whose events it lacks and whose loss is not accepted."""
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
        """A replay goes topic by topic, so it may spend a quota sooner than the node did.

        A shipment that this node has received must still be opened, or it would be delivered again.
        """
        return shipment in open_now or shipment in received_on(topic)

    for chain in log.chains(known=ledger.positions):
        tail: list[Batch] = []
        for part in log.parts_after(chain, ledger.positions.get(chain, Position())):
            # Only the tail can be unsynced. A stream is synced before the next one is begun, and
            # a gap is by definition a part that was once synced.
            if part.start.offset == 0 or isinstance(part, Gap):
                tail = []
            if isinstance(part, Gap):
                gaps.append(part)
                if is_identified(chain.topic):
                    ledger.positions[chain] = part.end
            else:
                tail.append(part)
                ledger.fold(part, partial(was_open, chain.topic))
        # After a kill, the tail is visible but may not be durable. It is written again rather than
        # only synced, because after a failed sync Linux marks the lost pages as written.
        log.append(tail)
    return ledger, log.unaccepted(gaps)


def _read(index: Path) -> Ledger | None:
    with suppress(OSError, msgspec.DecodeError):
        saved = (index / _FILE).read_bytes()
        digest, encoded = saved[:_DIGEST_BYTES], saved[_DIGEST_BYTES:]
        if sha256(encoded).digest() == digest:
            decoder = msgspec.msgpack.Decoder(Ledger, dec_hook=lambda _, text: Ranges.parse(text))
            return decoder.decode(encoded)
    return None
