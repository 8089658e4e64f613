"""List what a watch would free if a sink were retired. Runs in a worker, and changes nothing."""

from collections.abc import Iterator

from msgspec import Struct, field

from bus.streams import Chain, Position
from xfer.formats.events import RangesBySink
from xfer.ledger.holders import Holders
from xfer.origin.inputs.send.job import Amount
from xfer.origin.inputs.watch.scanner import WatchScanner
from xfer.origin.originals import Original
from xfer.origin.release import policy

_FILES_AT_A_TIME = 3000


class RetirePreview(Struct):
    """The totals for one watch."""

    dir: bytes
    sinks: tuple[str, ...]  # The sinks that would remain.
    move_to: bytes
    delay_s: float
    freed: Amount = field(default_factory=Amount)
    stays: Amount = field(default_factory=Amount)  # The other sinks have yet to confirm these.


def foresee(
    forecast: RetirePreview,
    scanner: WatchScanner,
    synced: dict[Chain, Position],
    receipts: dict[str, RangesBySink],
) -> Iterator[list[bytes]]:
    """Fills in the forecast, and yields the paths that would be freed, some at a time.

    The scanner has the watch without that sink. `receipts` are those of the open shipments.
    """
    freed: list[Original] = []
    terms = scanner.planner.terms
    for count, (original, version) in enumerate(scanner.freeable(synced), 1):
        holders = version.holders if version else Holders()
        if version:
            for sink, files in receipts.get(version.shipment, {}).items():
                if version.index in files:
                    holders = holders.with_receipt(sink)
        if policy.rule_holds(terms, holders):
            forecast.freed.add([original])
            freed.append(original)
        else:
            forecast.stays.add([original])
        if count % _FILES_AT_A_TIME == 0:
            yield [original.source for original in freed]
            freed = []
    yield [original.source for original in freed]
