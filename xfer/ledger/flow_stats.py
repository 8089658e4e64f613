"""Count what each origin has under way to each sink, and how that has gone, for `status`.

The counts are updated as events are folded, so that nobody need walk the open shipments.
"""

from contextlib import suppress

from msgspec import Struct

from bus.signed_streams import Topic
from xfer.base.errors import show
from xfer.base.ranges import Ranges
from xfer.formats import events
from xfer.fs.paths import status_from

MAX_COUNT = 1 << 62  # Caps sums of sizes, which other nodes claim, so that they fit a checkpoint.
_REASON_CHARS = 500


class ProblemCount(Struct):
    """How many files had one kind of problem, and the latest example."""

    files: int
    time: str  # Of the latest, by its author's clock.
    detail: str


class Flow(Struct):
    """The counts for one origin and one sink."""

    open: dict[str, tuple[int, int]] = {}  # Files and bytes of each shipment, oldest first.
    delivered_files: int = 0
    delivered_bytes: int = 0  # Of the shipments in which nothing was refused.
    refusals: ProblemCount | None = None
    skips: ProblemCount | None = None
    trouble: str = ""

    def end(self, shipment: str, confirmed: Ranges) -> None:
        files, size = self.open.pop(shipment)
        self.delivered_files = min(self.delivered_files + _count(confirmed, files), MAX_COUNT)
        if _count(confirmed, files) == files:
            self.delivered_bytes = min(self.delivered_bytes + size, MAX_COUNT)
        if confirmed or not self.open:
            self.trouble = ""


class FlowStats(Struct):
    """Owns the `Flow` of each origin and sink that this node has heard of."""

    by_origin: dict[str, dict[str, Flow]] = {}  # By origin, and then by sink.

    def fold(
        self, time: str, author: str, event: events.OfShipment, topic: Topic, plan: events.Planned
    ) -> None:
        """Apply an event that counts, and whose shipment is open."""
        name, flows = plan.shipment, self.by_origin.setdefault(topic.origin, {})
        match event:
            case events.Planned() if event is plan:
                for sink in set(plan.to).intersection(topic.sinks):
                    flows.setdefault(sink, Flow()).open[name] = _planned(plan)
            case events.Packed():
                for sink in plan.to:
                    if flow := _awaiting(flows, name, sink):
                        flow.open[name] = max(event.files, 0), max(event.size, 0)
            case events.Receipt() if flow := _awaiting(flows, name, author):
                flow.end(name, Ranges.below(flow.open[name][0]) - event.refused)
            case events.Refused() if flow := _awaiting(flows, name, author):
                flow.refusals = _with(flow.refusals, 1, time, f"{show(event.path)}: {event.reason}")
            case events.Waiting() if flow := _awaiting(flows, name, author):
                flow.trouble = event.reason[:_REASON_CHARS]
            case events.Dropped() if flow := _awaiting(flows, name, event.sink):
                flow.trouble = f"{author} dropped a packet: {event.reason[:_REASON_CHARS]}"
            case events.Released():
                for sink in plan.to:
                    if flow := _awaiting(flows, name, sink):
                        flow.end(name, event.holders.get(sink, Ranges()))
                for sink in set(event.skipped).intersection(topic.sinks):
                    if files := _count(event.delete - event.holders.get(sink, Ranges()), MAX_COUNT):
                        flow = flows.setdefault(sink, Flow())
                        flow.skips = _with(flow.skips, files, time, name)

    def audited(self, origin: str, audit: events.Audited) -> None:
        """Once an audit finds everything at a sink, the files that skipped it are no problem."""
        flow = self.by_origin.get(origin, {}).get(audit.sink)
        if flow and audit.whole and not (audit.missing or audit.damaged or audit.unreadable):
            flow.skips = None


def _awaiting(flows: dict[str, Flow], shipment: str, sink: str) -> Flow | None:
    """The sink's flow, if the shipment is still open in it."""
    return flows[sink] if sink in flows and shipment in flows[sink].open else None


def _planned(plan: events.Planned) -> tuple[int, int]:
    """The files and bytes by the plan alone. A large file's `packed` line may be days away."""
    if plan.status:
        with suppress(ValueError):
            return 1, min(max(status_from(plan.status).st_size, 0), MAX_COUNT)
    return 0, 0


def _count(files: Ranges, below: int) -> int:
    return len(files & Ranges.below(below))


def _with(cases: ProblemCount | None, files: int, time: str, detail: str) -> ProblemCount:
    total = min((cases.files if cases else 0) + files, MAX_COUNT)
    return ProblemCount(total, time, detail[:_REASON_CHARS])
