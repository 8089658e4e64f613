"""Deliberate bugs, each of which the simulation must catch. They show that it can fail.

A bug is an edit to the text of a shipped module. If that text has gone, applying it raises.
"""

from importlib import import_module
from inspect import getsource
from textwrap import dedent
from typing import Any

from msgspec import Struct

from scenarios.simulation.standins import Patch


class Bug(Struct, frozen=True):
    function: str  # `module:Class.method` or `module:function`.
    right: str
    wrong: str
    verdict: str  # What the oracle must say.
    # Where to look, which only makes the search short.
    faults: tuple[str, ...] = ("kill",)
    nodes: int = 2
    atomic: bool = False
    unseen: bool = False
    races_late: bool = False
    stride: int = 0  # If set, each fault comes alone, at every nth call in turn.
    seed: int = 0  # Tried first. Any change to the product may move the one that catches it.

    def patch(self) -> Patch:
        module_name, _, path = self.function.partition(":")
        module = import_module(module_name)
        *above, name = path.split(".")
        owner = getattr(module, above[0]) if above else module
        source = getsource(getattr(owner, name))
        assert self.right in source, f"{self.function} no longer holds {self.right!r}"
        made: dict[str, Any] = {}
        exec(dedent(source.replace(self.right, self.wrong)), vars(module), made)
        return owner, name, made[name]


BUGS = {
    "no-data-sync": Bug(
        "xfer.sink.stores.directory.commit:commit",
        "SyncBarrier.wait(*(on_staging for _, on_staging in written))",
        "pass",
        "before it is synced",
    ),
    "no-directory-sync": Bug(
        "xfer.sink.stores.directory.commit:_publish",
        "SyncBarrier.wait(tree.barrier)",
        "pass",
        "is lost",
    ),
    "no-intent": Bug(
        "xfer.sink.stores.directory.commit:commit",
        "durable.write_file(inbox.staging / intent, wire.encode(intended), 0o600)",
        "pass",
        "delivered twice",
        seed=39,
    ),
    "failed-sync-ignored": Bug(
        "xfer.fs.durable:sync",
        "os.fsync(fd)",
        "with suppress(OSError): os.fsync(fd)",
        "before it is synced|is lost",
        ("failed_write_back",),
        seed=5,
    ),
    "log-not-synced": Bug(
        "xfer.ledger.log.log_files:LogFiles._write",
        "durable.sync(fd)",
        "pass",
        "delivered twice|no end in sight|the log does not tell",
        ("power_loss",),
    ),
    "acknowledgement-as-receipt": Bug(
        "xfer.origin.ship.shipper:Shipper.on_passed",
        "        self._table.update(shipment, transfer)",
        "        if shipment.packed and not (transfer.todo or transfer.out):\n"
        "            receipt = events.Receipt(shipment.name, shipment.packed.digest, b'', '')\n"
        "            self._releaser.on_receipt(shipment, transfer.sink, receipt)",
        "is lost",
    ),
    "one-sink-is-enough": Bug(
        "xfer.origin.release.policy:_tally",
        "terms.rule.holds(set(held_by))",
        "True",
        "is lost",
        ("partition",),
        4,
        seed=64,
    ),
    "no-second-check": Bug(
        "xfer.origin.release.delete:_delete",
        "        check(with_atime=not is_locked)\n",
        "",
        "is lost|in use",
        races_late=True,
        seed=30,
    ),
    "no-check-of-ctime-or-bytes": Bug(
        "xfer.origin.release.delete:_Sweep._delete_file",
        "if not (is_untouched and _is_same_content(before, read)):",
        "read, reading.is_settled = before, True\n            if False:",
        "is lost",
        seed=10,
    ),
    "not-put-back": Bug(
        "xfer.origin.release.delete:put_back",
        "for file in files:",
        "for file in ():",
        "is not freed",
        stride=37,
        seed=20,
    ),
    "payload-not-verified": Bug(
        "xfer.formats.packet.jar:Packet.verify",
        "digest_of(payload) != entry.digest",
        "False",
        "content that it never had",
        ("flipped_bit", "flipped_bit", "partition"),
        3,
        seed=1,
    ),
    "staged-pieces-trusted": Bug(
        "xfer.sink.stores.directory.large_file_staging:LargeFileStaging.recheck",
        "digest and RECORD.pack(offset, length, digest) == record",
        "True",
        "content that it never had",
        ("power_loss",),
        stride=3,
        seed=1,
    ),
    "other-content-overwritten": Bug(
        "xfer.sink.stores.directory.name_conflicts:NameConflicts.resolve",
        "may_go = (extends or",
        "may_go = (True or",
        "destroyed",
        seed=14,
    ),
    "late-version-wins": Bug(
        "xfer.sink.stores.directory.name_conflicts:NameConflicts.resolve",
        "if is_late:",
        "if False:",
        "has displaced",
        ("stall",),
        4,
        seed=2,
    ),
    "own-receipt-forgotten": Bug(
        "xfer.sink.context:SinkContext.awaited",
        " and self.name not in shipment.receipts",
        "",
        "delivered twice",
        ("duplicate", "partition"),
        3,
        seed=31,
    ),
    "nothing-sent-again": Bug(
        "xfer.origin.ship.sink_transfer:SinkTransfer.decide",
        "self.lose(lost)",
        "pass",
        "has not reached",
        ("wipe",),
        3,
        seed=23,
    ),
    "queue-not-freed": Bug(
        "xfer.transport.spool.queues:Queues.release",
        "self._holdings.release(name)",
        "()",
        "still (keeps|holds)",
        ("partition",),
        4,
        seed=28,
    ),
    "set-not-finished": Bug(
        "xfer.sink.stores.directory.commit:_read_intent",
        "entries = entries_in(fd, header) if",
        "entries = entries_in(fd, header)[:1] if",
        "without the rest of its set",
        atomic=True,
        stride=5,
        seed=1,
    ),
    "notice-before-its-files": Bug(
        "xfer.sink.stores.directory.set_publisher:SetPublisher._show_one_by_one",
        "SyncBarrier.wait(self._tree.barrier)",
        "pass",
        "before the rest of its set is safe",
        atomic=True,
    ),
    "reply-before-receipts": Bug(
        "xfer.origin.inputs.notice.lifecycle:NoticeLifecycle._review",
        "if is_open and not (self._planner.marks or (version and version.owed)):",
        "if is_open and not review.events.append(self._complete(judged, (), utc_us)):",
        "is answered, and safe at",
        atomic=True,
        seed=4,
    ),
    "everybody-hears": Bug(
        "xfer.transport.topic_access:TopicAccess.reaches",
        "return node in self._carriers",
        "return True or node in self._carriers",
        "has no part",
        nodes=6,
    ),
    "shared-lease-trusted": Bug(
        "xfer.origin.release.writer_evidence:why_unseen_in",
        "if not system.sees_all_writers:",
        "if False:",
        "in use",
        unseen=True,
        seed=8,
    ),
    "no-lease-means-no-writer": Bug(
        "xfer.origin.release.delete:_Sweep._delete_file",
        '"" if is_leased else writer_evidence.NOT_THE_OWNER',
        '""',
        "in use",
        unseen=True,
        seed=9,
    ),
    "times-trusted": Bug(
        "xfer.origin.release.writer_evidence:unchanged_for_s",
        "age_s - TIMES_LAG_S",
        "age_s",
        "in use",
        unseen=True,
        seed=52,
    ),
    "clock-jump-believed": Bug(
        "xfer.origin.release.writer_evidence:FileClocks._believed",
        "if lead_s <= known_s or",
        "if True or",
        "in use",
        ("clock_jump",),
        unseen=True,
        seed=15,
    ),
    "standing-receipts-forgotten": Bug(
        "xfer.origin.inputs.send.earlier_move_receipts:EarlierReceipt.is_held_by",
        "return sink in",
        "return False and sink in",
        "while it waited",
        unseen=True,
        seed=29,
    ),
    "void-receipts-count": Bug(
        "xfer.origin.release.policy:_tally",
        "if not terms.frees:",
        "if True:",
        "is lost",
        ("restored_sink",),
        seed=25,
    ),
    "open-shipment-not-doubted": Bug(
        "xfer.origin.ship.shipment:Shipment.on_sink_restored",
        "self.restored_sinks.add(sink)",
        "pass",
        "is lost",
        ("restored_sink", "partition"),
        3,
        seed=7,
    ),
    "release-outruns-a-restore": Bug(
        "xfer.origin.ship.releaser:Releaser.on_released",
        "if restored:",
        "if False:",
        "is lost",
        ("restored_sink", "partition"),
        3,
        seed=72,
    ),
    "restored-home-unnoticed": Bug(
        "xfer.ledger.restored_sinks:RestoredSinks.fold",
        "if is_origin and after <",
        "if False and after <",
        "has not noticed",
        ("restored_sink",),
        seed=2,
    ),
    "restored-inbox-unnoticed": Bug(
        "xfer.repair.restore_detector:RestoreDetector._compare",
        "return found < expected",
        "return False",
        "has not noticed",
        ("restored_sink",),
        seed=4,
    ),
    "reload-in-part": Bug(
        "xfer.runtime.apply_config:NodeRuntime.prepare",
        "        has_inboxes = ",
        "        self.node.configure(config, peers, watches)\n        has_inboxes = ",
        "to be kept or in use",
        ("reload",),
        seed=2,
    ),
    "log-not-mended": Bug(
        "xfer.ledger.log_mender:LogMender.on_copied",
        "self._log.mend(gap, copied.batches, keys, needs_key)",
        "pass",
        "has not mended",
        ("damaged_log",),
    ),
    "index-skips-damage": Bug(
        "xfer.ledger.log.log_files:LogFiles.after",
        "raise LogDamaged([part])",
        "continue",
        "delivered twice",
        ("damaged_log",),
        seed=115,
    ),
}
