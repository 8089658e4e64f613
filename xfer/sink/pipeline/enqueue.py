"""Write the log lines that enter a shipment's files into their inbox's stages.

These lines go into the log just before the receipt, so no file has a receipt without them. They
come from the verified manifests, so no origin can have a stage run on another's file.
"""

from collections.abc import Sequence

from bus.log_lines import quote
from xfer.base.ranges import Ranges
from xfer.formats.event_lines import to_line
from xfer.formats.events import Displaced, Entered, Names, OfSink, Receipt
from xfer.sink.stores.directory.staging import Staged


def lines_for(
    staged: Staged, said: Sequence[OfSink], stages: Names, shoved: bool, at: tuple[str, str]
) -> str:
    """The `queued` lines and their `entered` line. `at` is the time and this node's name."""
    receipt, header = next((e for e in said if isinstance(e, Receipt)), None), staged.header
    if receipt is None:
        return ""
    late = {event.index for event in said if isinstance(event, Displaced) and event.late}
    left_out = late.union(receipt.refused)
    files = {n: e for n, e in enumerate(staged.entries) if e.kind == "file" and n not in left_out}
    if not files:
        return ""
    entered = Entered(
        shipment=header.shipment,
        inbox=receipt.inbox,
        stages=stages,
        algorithm=header.algorithm,
        files=Ranges(files),
        had=Ranges(files) if header.restores else receipt.had,
        is_set=bool(header.set_files),
        notice=header.set_files - 1 if header.notice else -1,
        shoved=shoved,
        restores=header.restores,
    )
    start = f"{' '.join(at)} queued shipment={header.shipment}"  # Far faster than `to_line`.
    lines = [
        f"{start} index={n} path={quote(e.path)} digest={header.file_digest or e.digest.hex()}\n"
        for n, e in files.items()
    ]
    return "".join(lines) + to_line(*at, entered)
