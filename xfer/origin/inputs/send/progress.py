"""Keep a send's tally, report its problems, and track how long each sink has been quiet."""

from collections.abc import Callable, Sequence

from bus.signed_streams import Topic
from xfer.base.actions import Emit, Post, Report
from xfer.base.errors import show
from xfer.base.units import counted, format_age, format_duration
from xfer.config.model import ASSUME_CLOSED_S
from xfer.formats.events import Displaced, Event, Skipped
from xfer.origin.inputs.scan import Problem, report_of
from xfer.origin.inputs.send.earlier_move_receipts import EarlierReceipt
from xfer.origin.inputs.send.job_and_tally import SendJob, SendTally
from xfer.origin.originals import Original
from xfer.origin.ship.shipment import Observer

_MOST_DEFERRED_NAMED = 20  # More would bury the other problems.


class SendProgress(Observer):
    """Owns a send's tally, and observes all of the send's orders."""

    def __init__(
        self, job: SendJob, topic: Topic, report: Callable[[Report], None], emit: Emit
    ) -> None:
        self.job, self.tally = job, SendTally.of(job)
        self.quiet_s = dict.fromkeys(job.sinks, 0.0)
        self.report, self._topic, self._emit = report, topic, emit
        self.has_failures = False
        self.unsound: set[bytes] = set()
        self._deferred_for_s = 0.0  # The longest that a kept original has yet to wait.
        self._reported: set[tuple[bytes, str]] = set()

    def live_sinks(self) -> tuple[str, ...]:
        return tuple(sink for sink, tally in self.tally.sinks.items() if not tally.given_up)

    def moved(self, sink: str, packet_bytes: int) -> None:
        """Count moving bytes as progress, since on a slow link a packet may outlast the timeout."""
        if tally := self.tally.sinks.get(sink):
            tally.wire_bytes += packet_bytes
            if not tally.trouble:
                self.quiet_s[sink] = 0.0

    def progressed(self, sink: str, payload_bytes: int) -> None:
        self.quiet_s[sink] = 0.0
        self.tally.sinks[sink].trouble = ""
        self.tally.sinks[sink].settled_bytes += payload_bytes

    def troubled(self, sink: str, reason: str) -> None:
        if sink in self.tally.sinks:
            self.tally.sinks[sink].trouble = reason

    def delivered(self, sink: str, originals: list[Original], had: list[Original]) -> None:
        self.tally.sinks[sink].delivered.add(originals)
        self.tally.sinks[sink].already_there.add(had)

    def found_there(self, sink: str, originals: list[Original]) -> None:
        """Count originals that the sink holds already, and that are not shipped to it."""
        tally = self.tally.sinks[sink]
        before = tally.already_there.size
        tally.settled_bytes += tally.already_there.add(originals).size - before

    def failed(self, failure: Problem) -> bool:
        """Count and report the problem, unless it is a repeat. Returns whether it was new."""
        if (failure.source, failure.reason) in self._reported:
            return False
        self._reported.add((failure.source, failure.reason))
        if isinstance(failure, Skipped):
            self.tally.skipped += 1
        else:
            self.tally.problems += 1
            self.has_failures = True
        self.report(report_of(failure))
        return True

    def deferred(self, original: Original, receipt: EarlierReceipt | None) -> None:
        """Report an original that is delivered, but kept because its writers cannot be seen."""
        if receipt and receipt.obstacle:
            self.failed(original.undeleted(receipt.obstacle))
            return
        self.tally.deferred += 1
        left_s = receipt.left_s if receipt else None
        left_s = self.job.assume_closed_s if left_s is None else left_s
        self._deferred_for_s = max(self._deferred_for_s, left_s)
        why = f", since {receipt.reason}" if receipt else ""
        if self.tally.deferred <= _MOST_DEFERRED_NAMED:
            self.problem(
                f"{show(original.source)}: delivered, but not deleted yet: "
                f"a writer may still have it open, which xfer cannot see{why}"
            )

    def changed_in_a_set(self, originals: list[Original]) -> None:
        reason = "it changed after it was read, so it is not deleted; send it again"
        self.on_problems([original.failed(reason) for original in originals])

    def advise_on_deferred(self) -> None:
        if (unnamed := self.tally.deferred - _MOST_DEFERRED_NAMED) > 0:
            others = counted(unnamed, "more file")
            self.problem(f"{others} will not be deleted yet, for the same reason")
        if not self.tally.deferred:
            return
        text = (
            "such files are deleted once they have been unchanged for "
            f"{format_duration(self.job.assume_closed_s)}. Run this again in "
            f"{format_age(self._deferred_for_s + 1)}: it will delete them, and will not send "
            "them again."
        )
        if self.job.assume_closed_s == ASSUME_CLOSED_S:
            text += " If no writer pauses for long, shorten that, as in --assume-closed-after 10m."
        self.report(Report("note", text))

    def problem(self, text: str) -> None:
        self.tally.problems += 1
        self.report(Report("problem", text))

    def displaced(self, sink: str, event: Displaced) -> None:
        which = "a newer version, so this one" if event.late else "other content, which"
        text = f"{show(event.path)}: {sink} held {which} is kept as {show(event.kept_as)}"
        self.report(Report("note", text))

    def on_problems(self, problems: Sequence[Problem]) -> None:
        """Report and log those that are new."""
        self.post([problem for problem in problems if self.failed(problem)])

    def post(self, events: Sequence[Event]) -> None:
        if events and not self.job.dry_run:
            self._emit(Post(self._topic, events))
