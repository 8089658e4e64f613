"""Define the events of the log, one class for each verb.

A class's name is its verb and its fields are the line's keys, so renaming either changes the log's
format. A field at its default is left out. Unknown verbs and keys are passed over, so that the
lines of any release can be read.
"""

from msgspec import field

from xfer.base.event import Event as Event
from xfer.base.ranges import Ranges

Names = tuple[str, ...]
RangesBySink = dict[str, Ranges]
UNLINK = b"unlink"
REFUSED, UNDELETED, CHANGED = "refused", "undeleted", "changed"  # The values of `Failed.code`.


class OfShipment(Event, frozen=True):
    """The base of the events that are about one shipment."""

    shipment: str


class OfOrigin(OfShipment, frozen=True):
    """An event that counts only if the shipment's origin wrote it."""


class OfSink(OfShipment, frozen=True):
    """An event that counts only if one of the shipment's sinks wrote it."""


class OfHolder(OfShipment, frozen=True):
    """An event from any node on the way. It can only change when packets are sent, not freed."""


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
    """The path is of a kind that xfer does not carry."""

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
    """A file changed while it was read, so what was read of it is void."""

    path: bytes
    source: bytes


# What an origin says of a shipment.


class Planned(OfOrigin, frozen=True, omit_defaults=True):
    """Opens a shipment. `shipment_kinds.py` tells its kind from the optional fields.

    `omit_defaults` keeps small the checkpoint, which stores the plan of every open shipment.
    """

    to: Names
    algorithm: str
    packets: int = 1
    compare: Names = ()  # Sinks that seem to hold the files already, and get only the manifests.
    held_by: Names = ()  # Sinks whose receipts for these very versions came in earlier shipments.
    priority: int = 5
    rank: int = 0  # Within a priority, the lowest goes first.
    watch: bytes = b""
    growing: bool = False
    stays: bool = False  # Its originals are never freed.
    delay_s: int = 0  # How long the originals stay once delivered. Only a trace reads this.
    # A retry to one sink of files that it did not accept, while the first shipment stays open.
    beside: bool = False
    directory_mode: str = "777"
    into_depth: int = 0
    inboxes: Names = ()  # The markers of the inboxes that the originals lie in.
    # For a `Child`: its ancestors, its parent first, and the way of the packet that it carries.
    inherits: Names = ()
    onward_to: Names = ()
    came_by: Names = ()
    # For a file in pieces, whose `file` line comes only once it has been read.
    path: bytes = b""
    source: bytes = b""
    status: str = ""
    known_digest: str = ""  # The digest that earlier receipts for this version confirmed.
    resumes: str = ""  # The earlier shipment whose pieces the sinks have staged.
    restores: str = ""  # For a repair: the id of the version that it brings back, and ranks as.
    # For a `Query`: `audit` or `fetch`; the origin of the files, if that is not the asker; and how
    # often the sink is to report progress.
    asks: str = ""
    about: str = ""
    beat_ms: int = 0
    answers: str = ""  # For a `Reply`: the query whose bytes it carries.
    # For an `AtomicSet`, whose `path`, `source` and `status` are those of its first file.
    set_files: int = 0
    set_bytes: int = 0  # The space that a sink reserves.
    notice: bool = False  # Its last file is a notice, which is delivered last and is never freed.
    listing: str = ""  # A digest of its files' paths and statuses, by which a send resumes it.
    # For each sink that compares the set, the packets that it gets in full all the same.
    needs: RangesBySink = field(default_factory=dict)
    needs_bytes: int = 0  # The space that such a sink reserves.
    shoved: bool = False  # Its files pass their stages anew, even where a sink held them already.
    # The path of the set's notice, if the origin's own inbox is to copy the originals directly.
    lent: bytes = b""


class Listed(OfOrigin, frozen=True):
    """A file of a watch's atomic set, before it is read. These follow the plan, in order."""

    path: bytes
    source: bytes
    status: str


class Packed(OfOrigin, frozen=True):
    """The whole shipment has been read. Its `file` lines follow. A receipt must quote `digest`."""

    digest: str
    files: int
    size: int

    def confirmed_by(self, receipt: "Receipt", plan: Planned) -> Ranges:
        """The files that a receipt confirms: none if its digest is wrong or it splits a set."""
        if receipt.digest != self.digest or (plan.set_files and receipt.refused):
            return Ranges()
        return Ranges.below(self.files) - receipt.refused

    def holders(self, confirmed: RangesBySink, plan: Planned) -> RangesBySink:
        """The files that each sink holds, counting receipts from earlier shipments too."""
        held = dict.fromkeys(plan.held_by, Ranges.below(self.files)) | confirmed
        return {sink: files for sink, files in held.items() if files}


class File(OfOrigin, frozen=True):
    """One file of a shipment, as it was read."""

    index: int
    path: bytes
    source: bytes
    kind: str
    size: int
    digest: str
    status: str


class Sent(OfOrigin, frozen=True):
    """These packets have left for the sink, by way of these neighbours."""

    sink: str
    via: Names
    packets: Ranges
    loaded_us: int = 0  # When the last of them went onto a disk.


class Asked(OfOrigin, frozen=True):
    """The origin asks the sink and the relays which of these packets they hold."""

    sink: str
    serial: int
    packets: Ranges
    # All its files, if the origin cannot send them again. The sink must then give a receipt, which
    # refuses them unless it has delivered them.
    withdrawn: Ranges = field(default_factory=Ranges)
    needs: int = 0  # The sink is to answer `waiting` unless it has room for so many bytes.

    def answer(self, held: Ranges, unloaded: Names) -> "Holds":
        """The sink's answer, given the packets that it holds."""
        lacks = self.packets - held
        return Holds(self.shipment, self.sink, self.serial, held, lacks, unloaded=unloaded)


class Answered(OfOrigin, frozen=True):
    """These sinks have answered, some without taking every file. Others have yet to answer."""

    sinks: Names
    holders: RangesBySink = field(default_factory=dict)
    held_before: Names = ()


class Satisfied(OfOrigin, frozen=True):
    """The release rule holds, and the other sinks have until `grace_ends_us` to confirm."""

    since_us: int
    grace_ends_us: int


class Released(OfOrigin, frozen=True):
    """Closes a shipment, so that every node drops its packets. The origin may then delete."""

    delete: Ranges = field(default_factory=Ranges)  # The originals for which the rule holds.
    cancelled: str = ""
    holders: RangesBySink = field(default_factory=dict)  # The files that each sink has confirmed.
    skipped: Names = ()
    held_before: Names = ()
    satisfied_us: int = 0
    # What becomes of those originals: `unlink`, or the directory to move them to.
    fate: bytes = b""

    def move_to(self) -> bytes:
        return b"" if self.fate == UNLINK else self.fate


class Kept(OfOrigin, frozen=True):
    """An original that was released for deletion has stayed, for this reason."""

    index: int
    source: bytes
    reason: str
    status: str = ""  # Its new status, if it was renamed and put back, which moved its ctime.


class Deferred(OfOrigin, frozen=True):
    """An original stays until it has been unchanged for longer, as its writers cannot be seen."""

    index: int
    path: bytes
    source: bytes
    status: str
    algorithm: str
    digest: str  # Empty if its bytes were found to have changed, though its status has not.
    reason: str
    boot: str
    uptime_ms: int  # On the monotonic clock of that boot.
    age_ms: int  # The age of its mtime and ctime, by its file system's clock.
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
    """A file that the notice lists, as it was checked. It counts only once the verdict follows."""

    status: str
    digest: str
    by: bytes = b""  # The notice's path.


class Faulted(OfNotice, frozen=True):
    reason: str
    by: bytes


class Withheld(OfNotice, frozen=True):
    """The file is not sent, as another file of its accepted notice has changed or vanished."""

    by: bytes


class Judged(OfNotice, frozen=True):
    """The verdict on a notice. `source` is the name that the notice is given for it."""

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
    """The notice gets a new name, because it has a second verdict."""

    to: bytes


class Completed(OfNotice, frozen=True):
    """The notice waits for no more sinks, so its provider may be told."""

    holders: Names
    reply: bytes = b""


class Finished(OfNotice, frozen=True):
    """The notice has been renamed, and its provider has been answered."""


# What a sink says.


class Surveyed(OfSink, frozen=True):
    """A sink's answer to a survey. It is judged by size and mtime, so it confirms nothing."""

    inbox: bytes
    marker: str
    lacks: Ranges = field(default_factory=Ranges)
    unsure: Ranges = field(default_factory=Ranges)
    # The lacking files whose names are taken by something else.
    taken: Ranges = field(default_factory=Ranges)
    refuses: Ranges = field(default_factory=Ranges)  # The taken names that would not give way.
    absent: bytes = b""  # The outermost directory of the first path that the inbox lacks.


class Received(OfSink, frozen=True):
    """The whole shipment is staged at the sink, and is about to be committed."""

    via: str
    hops: int


class Lacks(OfSink, frozen=True):
    """The sink compared a hollow shipment with its inbox, and needs the payload."""


class Rechecked(OfSink, frozen=True):
    """The sink read back pieces staged before an interruption, and needs the `bad` ones again.

    With no ranges, it says that the commit of a large set is making progress.
    """

    good: Ranges = field(default_factory=Ranges)
    bad: Ranges = field(default_factory=Ranges)


class Waiting(OfSink, frozen=True):
    """The sink cannot take the shipment yet, for this reason."""

    reason: str
    needs: int = 0  # The bytes that do not fit. No packet is to come until `fits` or `holds`.


class Fits(OfSink, frozen=True):
    """The inbox has the room that the shipment was waiting for."""


class Refused(OfSink, frozen=True):
    """The sink will not deliver this file. The receipt that follows lists it as refused."""

    index: int
    path: bytes
    reason: str


class Displaced(OfSink, frozen=True):
    """A file's name was taken, so one of the two files was set aside as `kept_as`."""

    index: int
    path: bytes
    kept_as: bytes
    late: bool = False  # What was set aside is this shipment's file, being the older.


class Receipt(OfSink, frozen=True):
    """Every file but those refused is verified and synced in the inbox.

    `sink/receipts.py` makes these. `marker` identifies the inbox, and `had` lists the files that
    were there already.
    """

    digest: str
    inbox: bytes
    marker: str
    had: Ranges = field(default_factory=Ranges)
    refused: Ranges = field(default_factory=Ranges)

    def is_from_inbox(self) -> bool:
        """Whether a commit made it. Those for a child, a reply or a refusal have no marker."""
        return bool(self.marker)


class Queued(OfSink, frozen=True):
    """One of the files that the next `entered` line puts into the stages."""

    index: int
    path: bytes
    digest: str


class Entered(OfSink, frozen=True):
    """These files are to pass these stages, but those in `had` only if they never have."""

    inbox: bytes
    stages: Names
    algorithm: str
    files: Ranges
    had: Ranges = field(default_factory=Ranges)
    is_set: bool = False
    notice: int = -1  # The index of the set's notice, if it has one.
    shoved: bool = False
    restores: str = ""


class Processed(OfSink, frozen=True):
    """A file's new status at the stage that it has reached."""

    index: int
    path: bytes
    stage: str
    # `processing`, `complete`, `error`, or `waiting` for another try.
    # From an operator: `retried`, `held`, `released` or `skipped`.
    status: str
    inbox: bytes
    made: bytes = b""  # The file that this stage made, which later stages get instead.
    is_unwanted: bool = False  # The stage does not apply to this file.
    tries: int = 0  # How many tries have failed.
    due_us: int = 0
    reason: bytes = b""
    by: str = ""

    def has_passed(self) -> bool:
        return self.status in ("complete", "skipped")

    def status_after(self, before: str) -> str:
        """The file's status here, or at the next stage if it passed. A hold outlasts a run."""
        if before == "held" and self.status != "released":
            return before
        return self.status if self.status in ("processing", "error", "held") else "waiting"


class Checking(OfSink, frozen=True):
    """The sink is still reading the files that a query names."""

    read_bytes: int


FAULTS = ("missing", "damaged", "unreadable", "newer")


class Checked(OfSink, frozen=True):
    """The sink's answer to a query. Each file that is not listed has the digest asked for."""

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
    """Sums up an audit. The counts of faults leave out what was repaired."""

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
    """The answer to `asked`, from the sink or from a relay."""

    sink: str
    serial: int  # That of the `asked` line.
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
    """The shipment is not open here. If a sink says so, the origin ships the files anew."""

    highest: str = ""  # The highest id that this node has heard on the topic.


class Reordered(OfHolder, frozen=True):
    """A new priority. The origin's applies in every queue, and another node's only in its own."""

    priority: int


class Started(Event, frozen=True):
    """This process has taken up the topic, and may lack what an earlier one held."""


class Pruned(Event, frozen=True):
    """This node deletes the streams that it last wrote to before that time."""

    before: str


class Carried(Event, frozen=True):
    """This neighbour has had a part in the topic, and so hears its events."""

    by: str
    onward: bool = False  # This node gave it packets. If False, the topic came from it.


# What shows that a sink was restored from a backup.


class OfRestore(Event, frozen=True):
    """The base of the events by which the restore of a sink is noticed and dealt with."""


class Continued(OfRestore, frozen=True):
    """Opens a sink's stream, and says up to which place the sink holds its own chain."""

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
    """A node's status for its monitors, as `xfer status --json` has it."""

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
    """A decision about the files at or under the path that have not changed since it was made."""

    path: bytes = b""


class Cancelled(Mark, frozen=True):
    """The operator has cancelled these files, with `xfer cancel`."""


class Retried(Mark, frozen=True):
    """The operator has had these files tried again, with `xfer retry`."""


class Prioritised(Mark, frozen=True):
    priority: int = 5


class Lapsed(Mark, frozen=True):
    """Nothing is at that path any more, so the node forgets its marks."""


def _kinds(base: type[Event]) -> list[type[Event]]:
    return [leaf for kind in base.__subclasses__() for leaf in _kinds(kind) or [kind]]


VERBS = {kind.__name__.lower(): kind for kind in _kinds(Event)}
