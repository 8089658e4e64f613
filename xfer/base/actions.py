"""What the cores ask of each other and of whoever drives them. They do no I/O themselves."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct, structs

from bus.streams import Topic
from xfer.base.errors import EXPECTED, Unexpected, bare
from xfer.base.event import Event
from xfer.base.lanes import Lane

T = TypeVar("T")

OnUnexpected = Callable[[Unexpected], None]


class Work(Struct, Generic[T]):
    """A worker runs `call`. The cores' thread then runs `then`, or `failed` for an error."""

    lane: Lane
    call: Callable[[], T]
    then: Callable[[T], None] = lambda _: None
    failed: Callable[[Exception], None] | None = None
    # Calls with different partitions may overlap within a lane. Their results stay in order.
    partition: int = 0

    def perform(self, on_unexpected: OnUnexpected | None = None) -> Callable[[], None]:
        """Do the work, and return what the cores' thread must call.

        An unexpected error in `call` or `then` goes to `on_unexpected` and then to `failed`, so
        that only this work fails. It is raised instead if there is no `on_unexpected`, as in a
        simulation, or if the work is the log's, on which every decision rests.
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
    callback: Callable[[Any], None],
    outcome: object,
    failed: Callable[[Exception], None] | None,
    on_unexpected: OnUnexpected | None,
) -> None:
    try:
        callback(outcome)
    except Exception as error:
        if on_unexpected is None:
            raise
        _fail(Unexpected(error), failed, on_unexpected)


def _fail(
    error: Unexpected, failed: Callable[[Exception], None] | None, on_unexpected: OnUnexpected
) -> None:
    on_unexpected(error)
    if failed:
        _conclude(failed, error, None, on_unexpected)


def _raise(error: BaseException) -> None:
    raise error


class Post(Struct):
    """Put events on the bus. `then` is called once they, and all before, are on our disk."""

    topic: Topic
    events: Sequence[Event] = ()
    lines: str = ""  # Events that a worker has already written out.
    then: Callable[[], None] | None = None


class Arrived(Struct):
    """A packet has come. Call `done`, with whether it was kept, to make room for more."""

    data: memoryview
    came_by: tuple[str, ...]  # From its origin to our neighbour.
    sinks: tuple[str, ...]
    done: Callable[[bool], None]
    nesting: int = 0  # How many packets it was inside, if it was rebuilt here.

    @property
    def via(self) -> str:
        return self.came_by[-1]

    def without_data(self) -> "Arrived":
        """For keeping, without keeping the buffer from its pool."""
        return Arrived(memoryview(b""), self.came_by, self.sinks, self.done)


class Passed(Struct):
    """A packet has left its queue: the hop `via` kept it, or else it is lost."""

    shipment: str
    number: int
    sink: str
    via: str | None
    loaded_us: int = 0  # If it went onto a disk.


class Lost(Struct):
    """A queued packet was dropped."""

    shipment: str
    sink: str
    reason: str


class Rerouted(Struct):
    """One of several ways to the sink has gone."""

    sink: str


class Report(Struct):
    """A line for the operator."""

    kind: Literal["result", "status", "note", "problem"]
    text: str


Action = Work[Any] | Post | Arrived | Passed | Lost | Rerouted | Report
Emit = Callable[[Action], None]


def failing_to(failed: Callable[[Exception], None], emit: Emit) -> Emit:
    """An `emit` for one job, which gives `failed` to all work that has no handler of its own."""

    def emit_with_handler(action: Action) -> None:
        if isinstance(action, Work) and action.failed is None:
            action = structs.replace(action, failed=failed)
        emit(action)

    return emit_with_handler


def ignore(_: object) -> None:
    """For the failure of work that only tidies up, and that the next start does again."""
