"""The actions that the cores emit, for each other and for the loop that drives them.

A core is a state machine that does no I/O itself, so the simulation can drive the same code. All
cores run on one thread.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from bus.signed_streams import Topic
from xfer.base.errors import EXPECTED, Unexpected, bare
from xfer.base.event import Event
from xfer.base.worker_lanes import Lane

T = TypeVar("T")

OnUnexpected = Callable[[Unexpected], None]
_Failed = Callable[[Exception], None] | None


class Work(Struct, Generic[T]):
    """A blocking call for a worker to run in a lane.

    Afterwards the cores' thread passes the result to `then`, or an error to `failed`.
    """

    lane: Lane
    call: Callable[[], T]
    then: Callable[[T], None] = lambda _: None
    failed: _Failed = None
    # Calls with different partitions may overlap within a lane. Their results stay in order.
    partition: int = 0

    def perform(self, on_unexpected: OnUnexpected | None = None) -> Callable[[], None]:
        """Run `call`, and return the callback that the cores' thread must run next.

        An unexpected error in `call` or `then` goes to `on_unexpected` and then to `failed`, so
        that only this work fails. It is raised instead if there is no `on_unexpected`, as in a
        simulation. It is also raised for work in the "log" lane, because every decision depends on
        the log.
        """
        if self.lane == "log":
            on_unexpected = None
        try:
            result = self.call()
        except BaseException as error:
            if self.failed and isinstance(error, EXPECTED):
                return partial(_conclude, self.failed, bare(error), None, on_unexpected)
            if on_unexpected and isinstance(error, Exception):
                return partial(_fail, Unexpected(error), self.failed, on_unexpected)
            return partial(_raise, error)
        return partial(_conclude, self.then, result, self.failed, on_unexpected)


def _conclude(
    then: Callable[[Any], None], result: object, failed: _Failed, on_unexpected: OnUnexpected | None
) -> None:
    try:
        then(result)
    except Exception as error:
        if on_unexpected is None:
            raise
        _fail(Unexpected(error), failed, on_unexpected)


def _fail(error: Unexpected, failed: _Failed, on_unexpected: OnUnexpected) -> None:
    on_unexpected(error)
    if failed:
        _conclude(failed, error, None, on_unexpected)


def _raise(error: BaseException) -> None:
    raise error


class Post(Struct):
    """Publish events on the bus. `then` runs once they and all earlier ones are synced here."""

    topic: Topic
    events: Sequence[Event] = ()
    lines: str = ""  # Events that a worker has already formatted as lines.
    then: Callable[[], None] | None = None


class Arrived(Struct):
    """A packet has arrived. Call `done` with whether it was kept, to make room for more."""

    data: memoryview
    # The nodes that it passed through, from its origin to this node's neighbour.
    came_by: tuple[str, ...]
    sinks: tuple[str, ...]
    done: Callable[[bool], None]
    nesting: int = 0  # If it was rebuilt here from a split hop: how many packets it was nested in.

    @property
    def via(self) -> str:
        return self.came_by[-1]

    def without_data(self) -> "Arrived":
        """Return a copy that can be kept without keeping the packet's buffer from its pool."""
        return Arrived(memoryview(b""), self.came_by, self.sinks, self.done)


class Passed(Struct):
    """A packet has left its queue. `via` is the hop that kept it, or None if it was lost."""

    shipment: str
    number: int
    sink: str
    via: str | None
    loaded_us: int = 0  # When it was loaded onto a carried disk, if it was.


class Lost(Struct):
    """A queued packet was dropped."""

    shipment: str
    sink: str
    reason: str


class Rerouted(Struct):
    """One of several routes to the sink has gone."""

    sink: str


class AuditFinding(Struct):
    """What an audit found of one file. The field names are also the keys of its `--json`."""

    path: str  # Quoted as in a message.
    found: str  # Its state at the sink, such as "missing".
    outcome: str | None  # What came of its repair, or why it was not checked.


class Report(Struct):
    """A line for the operator."""

    kind: Literal["result", "status", "note", "problem"]
    text: str
    finding: AuditFinding | None = None  # The facts behind an audit's "result" line.


Action = Work[Any] | Post | Arrived | Passed | Lost | Rerouted | Report
Emit = Callable[[Action], None]
OnReport = Callable[[Report], None]


def ignore(_: object) -> None:
    """An error handler for work that only cleans up, and that the next start will repeat."""
