"""Every verb of the log.

A class's name is its verb and its fields are the line's keys. A field at its default is left
out, and unknown verbs and keys are passed over, so that versions can differ.
"""

from msgspec import field

from xfer.base.event import Event as Event
from xfer.base.ranges import Ranges

Names = tuple[str, ...]
RangesBySink = dict[str, Ranges]
UNLINK = b"unlink"
REFUSED, UNDELETED, CHANGED = "refused", "undeleted", "changed"  # The values of `Failed.code`.


class OfShipment(Event, frozen=True):
    shipment: str


class OfOrigin(OfShipment, frozen=True):
    """Counts only if the shipment's origin wrote it."""


class OfSink(OfShipment, frozen=True):
    """Counts only if one of the shipment's sinks wrote it."""


class OfHolder(OfShipment, frozen=True):
    """From any node on the way. It can only move the time at which packets are sent again."""


# What an origin says of a send, and of files that never got into a shipment.


class Offered(Event, frozen=True):
    job: str
    to: Names
    path: bytes
    source: bytes


class Stalled(Event, frozen=True):
    job: str
    sink: str
    reason: str


class Skipped(Event, frozen=True):
    """Not a thing that xfer carries."""

    path: bytes
    source: bytes
    reason: str


class Failed(Event, frozen=True):
    """A file was not sent or not deleted. `reason` is for people, and `code` for programs."""

    path: bytes
    source: bytes
    reason: str
    code: str = ""  # Empty for a cause that has no code, and in lines written by 0.2.0.
    sink: str = ""  # The sink that refused the file.


class Changed(Event, frozen=True):
    """It changed while it was read, so that reading is void."""

    path: bytes
    source: bytes


# What an origin says of a shipment.


class Planned(OfOrigin, frozen=True, omit_defaults=True):  # That keeps a checkpoint small.
    to: Names
    algorithm: str
    packets: int = 1
    compare: Names = ()  # Sinks that seem to hold it already, and get only its manifests.
    held_by: Names = ()  # Sinks whose receipts for these very versions came in earlier shipments.
    priority: int = 5
    rank: int = 0  # Within a priority, the lowest goes first.
    watch: bytes = b""
    growing: bool = False
    stays: bool = False  # Its originals are never freed.
    delay_s: int = 0  # How long they stay once delivered. Only a trace reads it.
    beside: bool = False  # It makes up for one sink what a shipment that is still open did not.
    directory_mode: str = "777"
    into_depth: int = 0
    inboxes: Names = ()  # The markers of the inboxes that the originals lie in.
    # For a child shipment: the names that it inherits, its parent's first, and where that goes.
    inherits: Names = ()
    onward_to: Names = ()
    came_by: Names = ()
    # For a file in pieces, whose `file` line comes only once it has been read.
    path: bytes = b""
    source: bytes = b""
    status: str = ""
    known_digest: str = ""  # What earlier receipts for this version were for.
    resumes: str = ""  # The earlier shipment whose pieces the sinks have staged.
    restores: str = ""  # For a repair: the id of the version that it brings back, and ranks as.
    # For a question: `audit` or `fetch`, whose files if not our own, and how often to report.
    asks: str = ""
    about: str = ""
    beat_ms: int = 0
    answers: str = ""  # The question whose bytes it brings back.
    # For an atomic set. Its `path`, `source` and `status` are those of its first file.
    set_files: int = 0
    set_bytes: int = 0  # What a sink reserves.
    notice: bool = False  # Its last file shows last, and is never freed.
    listing: str = ""  # A digest of its files' paths and statuses, by which a send resumes it.
    needs: RangesBySink = field(
        default_factory=dict
    )  # Packets that a sink which compares gets in full.
    needs_bytes: int = 0  # What such a sink reserves.
    shoved: bool = False  # Its files pass their stages anew, even where a sink held them already.
    # If the origin's own inbox is to take hard links to its files: where its notice lies.
    lent: bytes = b""


class Listed(OfOrigin, frozen=True):
    """A file of a watch's atomic set, before it is read. These follow the plan, in order."""

    path: bytes
    source: bytes
    status: str


class Packed(OfOrigin, frozen=True):
    """All of it has been read. Its `file` lines follow, and a receipt must quote this digest."""

    digest: str
    files: int
    size: int

    def confirmed_by(self, receipt: "Receipt", plan: Planned) -> Ranges:
        """Only the right digest counts, and a set only whole."""
        if receipt.digest != self.digest or (plan.set_files and receipt.refused):
            return Ranges()
        return Ranges.below(self.files) - receipt.refused

    def holders(self, confirmed: RangesBySink, plan: Planned) -> RangesBySink:
        """With the sinks that confirmed the same versions in earlier shipments."""
        held = dict.fromkeys(plan.held_by, Ranges.below(self.files)) | confirmed
        return {sink: files for sink, files in held.items() if files}


class File(OfOrigin, frozen=True):
    index: int
    path: bytes
    source: bytes
    kind: str
    size: int
    digest: str
    status: str


class Sent(OfOrigin, frozen=True):
    sink: str
    via: Names
    packets: Ranges
    loaded_us: int = 0  # When the last of them went onto a disk.


class Asked(OfOrigin, frozen=True):
    """Who holds these packets, which left for the sink?"""

    sink: str
    serial: int
    packets: Ranges
    # All its files, if the origin cannot send them again. The sink must then give its last word.
    withdrawn: Ranges = field(default_factory=Ranges)
    needs: int = 0  # The sink is to answer `waiting` unless it has room for so many bytes.

    def answer(self, held: Ranges, unloaded: Names) -> "Holds":
        """The sink's."""
        lacks = self.packets - held
        return Holds(self.shipment, self.sink, self.serial, held, lacks, unloaded=unloaded)


class Answered(OfOrigin, frozen=True):
    """These sinks are done with it, some without every file, while others have yet to answer."""

    sinks: Names
    holders: RangesBySink = field(default_factory=dict)
    held_before: Names = ()


class Satisfied(OfOrigin, frozen=True):
    """The release rule holds, and the other sinks have until then."""

    since_us: int
    grace_ends_us: int


class Released(OfOrigin, frozen=True):
    delete: Ranges = field(default_factory=Ranges)  # The originals for which the rule holds.
    cancelled: str = ""
    holders: RangesBySink = field(default_factory=dict)  # The files that each sink has confirmed.
    skipped: Names = ()
    held_before: Names = ()
    satisfied_us: int = 0
    fate: bytes = b""  # Of those to delete: `unlink`, or the directory to move them to.

    def move_to(self) -> bytes:
        return b"" if self.fate == UNLINK else self.fate


class Kept(OfOrigin, frozen=True):
    index: int
    source: bytes
    reason: str
    status: str = ""  # If it was renamed and put back, which moved its ctime.


class Deferred(OfOrigin, frozen=True):
    """Its writers cannot be seen, so this original stays until it has been unchanged for longer."""

    index: int
    path: bytes
    source: bytes
    status: str
    algorithm: str
    digest: str  # Empty if it was found to have changed, though its status has not.
    reason: str
    boot: str
    uptime_ms: int  # On the monotonic clock of that boot.
    age_ms: int  # Of its times, by its file system's clock.
    inboxes: Names = ()  # `SINK:MARKER` for each receipt that this shipment has for it.


class Deleted(OfOrigin, frozen=True):
    """Ends a release that had originals to delete."""

    files: Ranges = field(default_factory=Ranges)
    interrupted: bool = False
    deferred: int = 0  # How many `deferred` lines came before it.


class Restated(Event, frozen=True):
    """Opens a stream. Of all the topic's shipments so far, only those with these ids are open."""

    open: Names = ()
    highest: str = ""  # The id of the last one planned.


# What an origin notes of a notice. Each line is about one file, or about the notice itself.


class OfNotice(Event, frozen=True):
    notice: str  # An id.
    path: bytes
    source: bytes


class Announced(OfNotice, frozen=True):
    """A file that it lists, as checked. These count only once the verdict follows."""

    status: str
    digest: str
    by: bytes = b""  # The notice's path.


class Faulted(OfNotice, frozen=True):
    reason: str
    by: bytes


class Withheld(OfNotice, frozen=True):
    """Another file of its accepted notice has changed or vanished."""

    by: bytes


class Judged(OfNotice, frozen=True):
    """Its `source` is the name that the notice is now given."""

    verdict: str  # `done`, `bad` or `duplicate`. A `done` one may yet turn `bad`.
    watch: bytes
    was: bytes
    status: str
    digest: str = ""
    algorithm: str = ""
    files: int = 0
    claimed_us: int = 0
    reason: str = ""
    reply: bytes = b""
    shoved: bool = False
    forgets: bool = False  # Its files no longer count as received.


class Renamed(OfNotice, frozen=True):
    """It has a second verdict."""

    to: bytes


class Completed(OfNotice, frozen=True):
    """No sink is waited for any longer, so its provider may be told."""

    holders: Names
    reply: bytes = b""


class Finished(OfNotice, frozen=True):
    """It is renamed and answered."""


# What a sink says.


class Surveyed(OfSink, frozen=True):
    """Judged by size and mtime, so it confirms nothing."""

    inbox: bytes
    marker: str
    lacks: Ranges = field(default_factory=Ranges)
    unsure: Ranges = field(default_factory=Ranges)
    taken: Ranges = field(default_factory=Ranges)  # Of those it lacks: it has their names.
    refuses: Ranges = field(default_factory=Ranges)  # Of those taken: they would not give way.
    absent: bytes = b""  # The outermost directory of the first path that the inbox lacks.


class Received(OfSink, frozen=True):
    via: str
    hops: int


class Lacks(OfSink, frozen=True):
    """It compared a hollow shipment with its inbox, and needs the payload."""


class Rechecked(OfSink, frozen=True):
    """Pieces staged before an interruption were read back."""

    good: Ranges = field(default_factory=Ranges)
    bad: Ranges = field(default_factory=Ranges)


class Waiting(OfSink, frozen=True):
    reason: str
    needs: int = 0  # The bytes that do not fit. No packet is to come until `fits` or `holds`.


class Fits(OfSink, frozen=True):
    """The inbox now has the room that it was waiting for."""


class Refused(OfSink, frozen=True):
    index: int
    path: bytes
    reason: str


class Displaced(OfSink, frozen=True):
    index: int
    path: bytes
    kept_as: bytes
    late: bool = False  # What was set aside is this shipment's file, being the older.


class Receipt(OfSink, frozen=True):
    """Every file but those refused is verified and synced in the inbox."""

    digest: str
    inbox: bytes
    marker: str
    had: Ranges = field(default_factory=Ranges)
    refused: Ranges = field(default_factory=Ranges)

    def is_from_inbox(self) -> bool:
        """Whether a commit made it. Those for a child, a reply or a refusal have no marker."""
        return bool(self.marker)


class Queued(OfSink, frozen=True):
    """A file that the next `entered` line enters."""

    index: int
    path: bytes
    digest: str


class Entered(OfSink, frozen=True):
    """These files are to pass these stages. Of those that it `had`, only any that never did."""

    inbox: bytes
    stages: Names
    algorithm: str
    files: Ranges
    had: Ranges = field(default_factory=Ranges)
    is_set: bool = False
    notice: int = -1  # Its index.
    shoved: bool = False
    restores: str = ""


class Processed(OfSink, frozen=True):
    """What befell a file at the stage that it has come to."""

    index: int
    path: bytes
    stage: str
    # `processing`, `complete`, `error`, or `waiting` for another try.
    # From an operator: `retried`, `held`, `released` or `skipped`.
    status: str
    inbox: bytes
    made: bytes = b""  # What later stages get.
    is_unwanted: bool = False  # The stage is for other files.
    tries: int = 0  # That have failed.
    due_us: int = 0
    reason: bytes = b""
    by: str = ""

    def has_passed(self) -> bool:
        return self.status in ("complete", "skipped")

    def status_after(self, before: str) -> str:
        """At this stage, or at the next if it has passed. A hold outlasts what was running."""
        if before == "held" and self.status != "released":
            return before
        return self.status if self.status in ("processing", "error", "held") else "waiting"


class Checking(OfSink, frozen=True):
    """It is still reading what a question names."""

    read_bytes: int


FAULTS = ("missing", "damaged", "unreadable", "newer")


class Checked(OfSink, frozen=True):
    """Its answer to a question. All else in that has the digest asked for."""

    refusal: str = ""
    missing: Ranges = field(default_factory=Ranges)
    damaged: Ranges = field(default_factory=Ranges)
    unreadable: Ranges = field(default_factory=Ranges)
    newer: Ranges = field(default_factory=Ranges)

    def faults(self) -> tuple[Ranges, ...]:
        return self.missing, self.damaged, self.unreadable, self.newer


# What an origin says of an audit or a fetch.


class Unsound(Event, frozen=True):
    sink: str
    path: bytes
    source: bytes
    digest: str
    found: str


class Audited(Event, frozen=True):
    """The counts of faults leave out what was repaired."""

    sink: str
    whole: bool
    covers_since: str = ""
    sound: int = 0
    missing: int = 0
    damaged: int = 0
    unreadable: int = 0
    newer: int = 0
    repaired: int = 0


class Fetched(Event, frozen=True):
    sink: str
    into: bytes
    files: int
    size: int
    origin: str = ""


# What relays say. Sinks say `holds` and `started` too.


class Relayed(OfHolder, frozen=True):
    via: str
    hops: int
    to: Names


class Loaded(OfHolder, frozen=True):
    """A relay put these packets on a disk."""

    sink: str
    packets: Ranges
    loaded_us: int


class Holds(OfHolder, frozen=True):
    sink: str
    serial: int  # Of the question.
    packets: Ranges = field(default_factory=Ranges)
    lacks: Ranges = field(default_factory=Ranges)  # From the sink.
    passed: Ranges = field(default_factory=Ranges)  # From a relay: handed to the next hop.
    stuck: bool = False  # From a relay: it has no live route onward.
    forks: bool = False  # From a relay: it has several routes onward.
    loaded_us: int = 0  # From a relay: when the last of those passed went onto a disk.
    unloaded: Names = ()  # `PEER:TIME` of the newest disk load taken in from each peer.


class Dropped(OfHolder, frozen=True):
    sink: str
    reason: str


class Unknown(OfHolder, frozen=True):
    """It is not open here. From a sink, which will never take it, this has it shipped anew."""

    highest: str = ""  # The highest id that this node has heard on the topic.


class Reordered(OfHolder, frozen=True):
    """Its priority in every queue, if the origin says so. Else only in the author's own."""

    priority: int


class Started(Event, frozen=True):
    """This process has taken up the topic, and may lack what an earlier one held."""


class Pruned(Event, frozen=True):
    """This node deletes the streams that it last wrote to before that time."""

    before: str


class Carried(Event, frozen=True):
    """This neighbour has had a part in the topic, and so hears its events."""

    by: str
    onward: bool = False  # We handed it packets. Else the topic came from it.


# What shows that a sink was restored from a backup.


class OfRestore(Event, frozen=True):
    pass


class Continued(OfRestore, frozen=True):
    """Opens a sink's stream. It holds its own chain up to that place."""

    after: str = ""


class Restored(OfRestore, frozen=True):
    """A sink found this inbox older than its last receipt."""

    inbox: bytes


class Doubted(OfRestore, frozen=True):
    """The origin deletes nothing on the receipts that it has from that sink so far."""

    sink: str
    at: str  # The place in the sink's chain that showed it.
    reason: str
    restated: bool = False


class Cleared(OfRestore, frozen=True):
    sink: str
    at: str
    restated: bool = False


class Reported(Event, frozen=True):
    """To this node's monitors: its status, as `xfer status --json` has it."""

    status: bytes


# What a node notes for itself alone.


class Admitted(Event, frozen=True):
    peer: str
    key: str


class Disconnected(Event, frozen=True):
    peer: str
    reason: str


class Unloaded(Event, frozen=True):
    peer: str
    loaded_us: int


class Noted(Event, frozen=True):
    text: str


class Rejected(Event, frozen=True):
    via: str
    reason: str


# What a node's operator decides. Each stream restates those that stand, with their first time.


class Decision(Event, frozen=True, kw_only=True):
    since_us: int = 0
    by: str = ""


class Paused(Decision, frozen=True):
    peer: str = ""
    watch: bytes = b""


class Resumed(Decision, frozen=True):
    """Undoes a pause, or a sink's retirement."""

    peer: str = ""
    watch: bytes = b""


class Retired(Decision, frozen=True):
    sink: str


class Mark(Decision, frozen=True):
    """On the files at or under the path that have not changed since."""

    path: bytes = b""


class Cancelled(Mark, frozen=True):
    pass


class Retried(Mark, frozen=True):
    pass


class Prioritised(Mark, frozen=True):
    priority: int = 5


class Lapsed(Mark, frozen=True):
    """Nothing is at that path any more, so the node forgets its marks."""


def _kinds(base: type[Event]) -> list[type[Event]]:
    return [leaf for kind in base.__subclasses__() for leaf in _kinds(kind) or [kind]]


VERBS = {kind.__name__.lower(): kind for kind in _kinds(Event)}
