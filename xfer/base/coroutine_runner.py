"""Run coroutines on the cores' thread, for tasks that are a series of steps and waits.

The coroutines do no I/O themselves. They await `Work`, the log, and what other cores report.
"""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from bus.signed_streams import Topic
from xfer.base.actions import Emit, Post, Work
from xfer.base.errors import EXPECTED, bare
from xfer.base.worker_lanes import Lane

T = TypeVar("T")


class Future(Generic[T]):
    """A result or an expected error that will come later.

    Only the first outcome counts, and only one coroutine may await it.
    """

    def __init__(self) -> None:
        self._outcome: tuple[T] | Exception | None = None
        self.on_done: Callable[[], None] = lambda: None

    def __await__(self) -> Generator["Future[Any]", None, T]:
        if self._outcome is None:
            yield self
        return self.result()

    def is_done(self) -> bool:
        return self._outcome is not None

    def result(self) -> T:
        assert self._outcome is not None
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome[0]

    def give(self, value: T) -> None:
        self._settle((value,))

    def fail(self, error: Exception) -> None:
        self._settle(error)

    def _settle(self, outcome: tuple[T] | Exception) -> None:
        if self._outcome is None:
            self._outcome = outcome
            on_done, self.on_done = self.on_done, lambda: None
            on_done()


class Runner:
    """Owns one core's running coroutines, and can stop them all."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._running: set[Coroutine[Any, None, Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, None, T]) -> Future[T]:
        """Start the coroutine, and return a future for its result."""
        future: Future[T] = Future()

        def step() -> None:
            if coroutine not in self._running:
                return
            try:
                coroutine.send(None).on_done = resume
                return
            except StopIteration as stop:
                future.give(stop.value)
            except EXPECTED as error:
                future.fail(bare(error))
            self._running.discard(coroutine)

        # Emitted as work, so that the coroutine never runs inside the core that gave the result.
        def resume() -> None:
            self._emit(Work("now", step, failed=future.fail))

        self._running.add(coroutine)
        resume()
        return future

    def stop(self) -> None:
        """Close every running coroutine. None of those coroutines may call this."""
        while self._running:
            self._running.pop().close()

    def work(self, lane: Lane, call: Callable[[], T]) -> Future[T]:
        """Have a worker run the call in the lane."""
        future: Future[T] = Future()
        self._emit(Work(lane, call, future.give, future.fail))
        return future

    def synced(self, topic: Topic) -> Future[None]:
        """Return a future that is done once all events posted so far are synced to disk."""
        future: Future[None] = Future()
        self._emit(Post(topic, then=lambda: future.give(None)))
        return future
