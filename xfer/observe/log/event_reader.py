"""Read a home's events for `xfer log`: filter them, and follow new ones as they are logged."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from msgspec import Struct

from bus import log_lines
from bus.errors import BusError
from bus.log_lines import Line
from xfer.base.errors import UsageError
from xfer.base.ranges import Ranges
from xfer.base.times import moment
from xfer.formats import events as ev
from xfer.observe.log.file_query import FileQuery, Mention, ShipmentMention, shipment_in
from xfer.observe.log.search import LoggedEvent, SearchableLog, parse_event
from xfer.observe.log.time_order import Span, TimeOrderedLog, in_time_order

_INDEX = re.compile(rb"index=(\d{1,18})\b")
_MOST_HELD_PLANS = 1000


class EventFilter(Struct, frozen=True, kw_only=True):
    """Which events to read. An event must match every field that is set, by any one member."""

    verbs: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()  # The nodes that wrote the events.
    shipments: tuple[str, ...] = ()
    # Files or globs, as for `xfer trace`. These select the events of the files and of their
    # shipments.
    paths: tuple[bytes, ...] = ()
    since_us: int | None = None  # Microseconds since 1970, by the clock of the event's node.
    until_us: int | None = None


EVERYTHING = EventFilter()


def events(
    home: Path,
    only: EventFilter = EVERYTHING,
    *,
    last: int | None = None,
    follow: bool = False,
    stop: Callable[[], bool] = lambda: False,
) -> Iterator[Line]:
    """Return the home's events, oldest first, or only the newest `last` of them.

    With `follow`, new events are yielded until `stop` returns true. It is called several times a
    second. `last=0` gives only the events that are logged after this call. No running node is
    needed.
    """
    return _parsed(texts(home, only, last, follow, stop))


def texts(
    home: Path, only: EventFilter, last: int | None, follow: bool, stop: Callable[[], bool]
) -> Iterator[list[str]]:
    """Like `events`, but yield lists of printable lines. No list waits for further events."""
    if last is not None and last < 0:
        raise UsageError("the number of events cannot be negative.")
    # Made outside the generator, so that "new" counts from this call and not from the first `next`.
    streams, line_filter = TimeOrderedLog(str(home / "log")), _LineFilter(only, home)

    def batches() -> Iterator[list[str]]:
        line_filter.learn_the_past()
        if last is None:
            yield from _in_batches(in_time_order(streams.so_far(), line_filter.sift))
        else:
            newest = in_time_order(streams.so_far(), line_filter.sift, backwards=True)
            yield from _in_batches(reversed(list(islice(newest, last))))
        if follow:
            for spans in streams.growth(stop):
                yield from _in_batches(iter(line_filter.learn(spans)))
                yield from _in_batches(in_time_order(spans, line_filter.sift))

    return batches()


def mentions(home: Path, path: bytes) -> bool:
    """Say whether any event in the log is about a file that the path names."""
    line_filter = _LineFilter(EventFilter(paths=(path,)), home)
    line_filter.learn_the_past()
    return any(in_time_order(TimeOrderedLog(str(home / "log")).so_far(), line_filter.sift))


def _in_batches(found: Iterator[bytes]) -> Iterator[list[str]]:
    while batch := list(islice(found, 1000)):
        yield [log_lines.harmless(raw.decode(errors="surrogateescape")) for raw in batch]


def _parsed(batches: Iterator[list[str]]) -> Iterator[Line]:
    for text in chain.from_iterable(batches):
        with suppress(BusError):
            yield log_lines.parse(text)


class _LineFilter:
    """Applies an `EventFilter` to raw lines, and parses as few of them as it can.

    To filter by path, it tracks which shipments hold the files that the paths name.
    """

    def __init__(self, only: EventFilter, home: Path) -> None:
        self._verbs = {verb.encode() for verb in only.verbs}
        self._nodes = {node.encode() for node in only.nodes}
        self._since = b"" if only.since_us is None else moment(only.since_us).encode()
        self._until = b"~" if only.until_us is None else moment(only.until_us).encode()
        self._ids = {_id(text) for text in only.shipments}
        self._log = SearchableLog(home if only.paths else None)
        self._queries = [FileQuery(path, self._log) for path in only.paths]
        self._terms = [term.text for query in self._queries for term in query.terms()]
        # The indexes of the files that the paths name, by shipment id.
        self._files: dict[bytes, Ranges] = {}
        # `planned` lines that were held back, by shipment id. A later `file` line may show that the
        # shipment is wanted.
        self._held_plans: dict[bytes, bytes] = {}

    def learn_the_past(self) -> None:
        """Find the shipments of the wanted files in the log as it stands."""
        for query in self._queries:
            for logged in self._log.find(query.terms(), query.may_be_in):
                self._note_if_wanted(logged)

    def learn(self, spans: list[Span]) -> list[bytes]:
        """Note the wanted files in new spans. Return the held-back plans of their shipments."""
        if not self._queries:
            return []
        wanted = [self._note_if_wanted(parse_event(r)) for r in in_time_order(spans, self._naming)]
        return [plan for shipment in wanted if (plan := self._held_plans.pop(shipment, None))]

    def sift(self, block: bytes) -> list[bytes]:
        for wanted in (self._ids, self._verbs):
            if wanted and not any(text in block for text in wanted):
                return []
        return [raw for raw in block.splitlines() if self._takes(raw)]

    def _takes(self, raw: bytes) -> bool:
        parts = raw.split(b" ", 4)
        if len(parts) < 3 or parts[2] == b"sealed" or not self._since <= parts[0] <= self._until:
            return False
        if self._verbs and parts[2] not in self._verbs:
            return False
        if self._nodes and parts[1] not in self._nodes:
            return False
        if not (self._ids or self._queries):
            return True
        is_of_one = len(parts) > 3 and parts[3].startswith(b"shipment=")
        shipment = parts[3].rpartition(b"/")[2] if is_of_one else b""
        if self._ids and shipment not in self._ids:
            return False
        if not self._queries:
            return True
        if shipment in self._files:
            if parts[2] == b"listed":
                return bool(self._naming(raw)) and self._is_named(parse_event(raw))
            index = _INDEX.match(parts[-1])
            return not index or int(index[1]) in self._files[shipment]
        if parts[2] == b"planned" and shipment:
            self._held_plans[shipment] = raw
            if len(self._held_plans) > _MOST_HELD_PLANS:
                del self._held_plans[next(iter(self._held_plans))]
        return not shipment and bool(self._naming(raw)) and self._is_named(parse_event(raw))

    def _naming(self, block: bytes) -> list[bytes]:
        return [raw for raw in block.splitlines() if any(text in raw for text in self._terms)]

    def _is_named(self, logged: LoggedEvent | None) -> bool:
        event = logged and logged.event
        if isinstance(event, Mention):
            return any(query.may_match(event) for query in self._queries)
        path = event.source if isinstance(event, ev.Offered) else getattr(event, "path", b"")
        return bool(path) and any(query.names_any([path]) for query in self._queries)

    def _note_if_wanted(self, logged: LoggedEvent | None) -> bytes:
        """If the event is about a wanted file, note its shipment and return the shipment's id."""
        event = logged and logged.event
        if not (isinstance(event, ShipmentMention) and self._is_named(logged)):
            return b""
        shipment = event.shipment.rpartition("/")[2].encode()
        files = self._files.setdefault(shipment, Ranges())
        if isinstance(event, ev.File):
            files.add(event.index)
        return shipment


def _id(text: str) -> bytes:
    if not (name := shipment_in(text)):
        advice = "Write it as ORIGIN/ID, as in the log."
        raise UsageError(f"{text!r} does not name a shipment. {advice}")
    return name.rpartition("/")[2].encode()
