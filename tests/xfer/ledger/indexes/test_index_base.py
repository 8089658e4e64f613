"""The base of the indexes, tried with an index that only lists the notes in a log."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bus import signed_streams
from bus.names import id_of
from bus.signed_streams import Chain, Position, Topic
from tests.support import KEY, shipment
from xfer.formats import event_lines
from xfer.formats.events import Noted
from xfer.ledger.fold import Ledger, events_in
from xfer.ledger.indexes import index_base
from xfer.ledger.indexes.index_base import POSITIONS_SCHEMA, LogIndex, Pruning
from xfer.ledger.log.log_files import LogFiles

OWN, OUT = (Chain(Topic("summit", sinks), "summit") for sinks in [(), ("archive", "mirror")])


class Notes(LogIndex):
    FILE, TABLES = "notes.db", ("notes",)
    SCHEMA = "CREATE TABLE IF NOT EXISTS notes (text TEXT);" + POSITIONS_SCHEMA

    def texts(self):
        with self._using() as db:
            return "".join(text for (text,) in db.execute("SELECT * FROM notes"))

    def _fold(self, batch):
        for event in events_in(batch):
            self._db.execute("INSERT INTO notes VALUES (?)", (event.text,))


class SharedNotes(Notes):
    IS_SHARED = True


class Rig:
    def __init__(self, root):
        self.root, self.log, self.ends, self._said = root, LogFiles(root / "log"), {}, 0

    def say(self, text, stream=1, chain=OWN):
        """Returns the ends of the chains afterwards."""
        self._said += 1
        time = f"2027-01-01T00:00:00.{self._said:06d}Z"
        start = max(self.ends.get(chain, Position()), Position(id_of(shipment(stream))))
        line = event_lines.to_line(time, "summit", Noted(text)).encode()
        self.log.append([batch := signed_streams.seal(chain, start, line, time, KEY)])
        self.ends = self.ends | {chain: batch.end}
        return self.ends

    def index(self, kind=Notes):
        return closing(kind(self.root / "index", self.log))

    def read(self, kind=Notes):
        with self.index(kind) as index:
            index.catch_up(self.ends)
            return index.texts()

    def prune_first_stream(self):
        first = self.log.files(OWN)[0]
        ends = {OWN: Position(first.stem, first.stat().st_size)}
        with self.index() as index:
            index.keep(Pruning(self.log, Ledger("summit"), {OWN: [first]}, ends, self.ends))
        self.log.remove(OWN, [first])

    def back_up(self):
        """Returns the call that restores the log to its present state."""
        ends = self.ends
        shutil.copytree(self.root / "log", self.root / "backup")

        def restore():
            shutil.rmtree(self.root / "log")
            shutil.copytree(self.root / "backup", self.root / "log")
            self.log, self.ends = LogFiles(self.root / "log"), ends
            self.log.synced_at_start = ends

        return restore


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def test_chains_are_read_once_in_the_order_of_time_and_only_as_far_as_asked(rig):
    rig.say("a")
    rig.say("b", chain=OUT)
    earlier = rig.say("c")
    rig.say("d", chain=OUT)
    with rig.index() as index:
        index.catch_up(earlier)
        assert index.texts() == "abc"
    assert rig.read() == rig.read() == "abcd"


def test_a_caller_with_older_ends_does_not_make_the_index_read_again(rig):
    earlier = rig.say("a")
    rig.say("b", stream=2)
    rig.say("c", chain=OUT)
    with rig.index() as index:
        for ends in (rig.ends, earlier, rig.ends):
            index.catch_up(ends)
            assert index.texts() == "abc"


def test_a_failure_keeps_rows_and_positions_in_step(rig, monkeypatch):
    def fold_until_c(self, batch, fold=Notes._fold):
        fold(self, batch)
        if "c" in self.texts():
            raise KeyboardInterrupt

    for text in "abcd":
        rig.say(text)
    monkeypatch.setattr(index_base, "_STEP_BYTES", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Notes, "_fold", fold_until_c)
        rig.read()
    with rig.index() as index:
        assert index.texts() == "ab"
    assert rig.read() == "abcd"


@pytest.mark.parametrize(("kind", "expected"), [(Notes, "abc"), (SharedNotes, "ac")])
@pytest.mark.parametrize("is_read_at_once", [False, True])
@pytest.mark.parametrize(("lost", "new"), [(1, 2), (2, 3), (3, 2)])
def test_a_restored_log_has_each_event_folded_once(rig, kind, expected, is_read_at_once, lost, new):
    """Only an index that may have read unsynced events forgets what the log has lost.

    The new stream sorts before the lost one if the clock was set back too.
    """
    rig.say("a")
    restore = rig.back_up()
    rig.say("b", stream=lost)
    rig.read(kind)
    restore()
    if is_read_at_once:
        rig.read(kind)
    rig.say("c", stream=new)
    assert rig.read(kind) == rig.read(kind) == expected


@pytest.mark.parametrize("had_read", ["", "a", "ab", "abc"])
def test_an_index_misses_nothing_that_is_pruned(rig, had_read):
    for text, stream in [("a", 1), ("b", 1), ("c", 2)]:
        rig.say(text, stream)
        if text in had_read:
            rig.read()
    rig.prune_first_stream()
    assert rig.read() == "abc"


def test_no_stream_is_deleted_while_an_index_reads_the_log(rig, monkeypatch):
    rig.say("a")
    rig.say("b", stream=2)
    first = rig.log.files(OWN)[0]
    remover = threading.Thread(target=rig.log.remove, args=(OWN, [first]))

    def align_and_pause(self, ends):
        remover.start()
        remover.join(0.05)

    monkeypatch.setattr(Notes, "_align", align_and_pause)
    assert rig.read() == "ab"
    remover.join()
    assert not first.exists()


def test_threads_that_catch_up_at_once_fold_each_batch_once(rig, monkeypatch):
    monkeypatch.setattr(index_base, "_STEP_BYTES", 1)
    texts = "abcdefghijklmnopqrstuvwxyz"
    every_end = [rig.say(text) for text in texts]

    def read(ends):
        index.catch_up(ends)
        return index.texts()

    with rig.index() as index, ThreadPoolExecutor(8) as threads:
        seen = list(threads.map(read, reversed(every_end)))
    assert all(texts.startswith(each) and len(each) >= 26 - n for n, each in enumerate(seen))


def test_an_index_misses_nothing_that_is_pruned_between_its_steps(rig, monkeypatch):
    """The caller took its ends before the pruner opened a new stream."""
    monkeypatch.setattr(index_base, "_STEP_BYTES", 1)
    rig.say("a")
    earlier = rig.say("b")
    with rig.index() as index:
        next(steps := index.catch_up_in_steps(earlier))
        rig.say("c", stream=2)
        rig.prune_first_stream()
        list(steps)
        assert index.texts() == "ab"
