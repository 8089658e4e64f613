"""List what a watch would free if a sink were retired. Runs in a worker, and changes nothing."""

from collections.abc import Iterator

from msgspec import Struct, field

from xfer.formats.events import RangesBySink
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.index_base import Positions
from xfer.origin.inputs.send.job_and_tally import Amount
from xfer.origin.inputs.watch.scanner import WatchScanner
from xfer.origin.release import policy

_FILES_AT_A_TIME = 3000
_Receipts = dict[str, RangesBySink]  # By shipment: the files that each sink has confirmed.


class RetirePreview(Struct):
    """The totals for one watch."""

    dir: bytes
    sinks: tuple[str, ...]  # The sinks that would remain.
    move_to: bytes
    delay_s: float
    freed: Amount = field(default_factory=Amount)
    stays: Amount = field(default_factory=Amount)  # The other sinks have yet to confirm these.


def foresee(
    forecast: RetirePreview, scanner: WatchScanner, synced: Positions, receipts: _Receipts
) -> Iterator[list[bytes]]:
    """Fills in the forecast, and yields the paths that would be freed, some at a time.

    The scanner has the watch without that sink. `receipts` are those of the open shipments.
    """
    freed: list[bytes] = []
    for count, (original, version) in enumerate(scanner.freeable(synced), 1):
        holders = version.holders if version else Holders()
        if version:
            for sink, files in receipts.get(version.shipment, {}).items():
                if version.index in files:
                    holders = holders.with_receipt(sink)
        if policy.rule_holds(scanner.planner.terms, holders):
            forecast.freed.add([original])
            freed.append(original.source)
        else:
            forecast.stays.add([original])
        if count % _FILES_AT_A_TIME == 0:
            yield freed
            freed = []
    yield freed
