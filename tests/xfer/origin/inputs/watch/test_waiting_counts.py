"""Status gives the policy's reasons, and goes by a failure's code and not by its wording."""

import math

import pytest

from bus import release_rules
from tests.support import scan, write
from xfer.config.model import Watch
from xfer.formats.events import REFUSED, UNDELETED, Failed
from xfer.fs.paths import status_text
from xfer.ledger.fold import Ledger
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.watched_versions import Version
from xfer.origin.inputs.watch.retries import Failure
from xfer.origin.inputs.watch.waiting_counts import PendingStats

EITHER = {"delete_after_s": 0, "rule": release_rules.parse("a or b")}


@pytest.fixture
def why(tmp_path):
    (original,) = scan(write(tmp_path / "file"))

    def why(holders, *, failed=None, is_disk_low=False, is_deferred=False, **terms):
        source, status = original.source, status_text(original.status)
        failures = {source: Failure(failed, 1, math.inf)} if failed else {}
        watch = Watch(bytes(tmp_path), ("a", "b"), **terms)
        pending = PendingStats(watch, Ledger("summit"), failures, (), utc_us=2_000_000)
        pending.is_disk_low = is_disk_low
        version = Version(source, status, "", Holders.decode(holders), 1, "closed", "", "", 0)
        pending.count([original], {source: version}, [source] if is_deferred else [])
        (reason,) = pending.groups
        return reason

    return why


def test_each_verdict_has_its_reason(why):
    assert why("a,b?") == ("kept", ())
    assert why("a,b?", delete_after_s=0) == ("waiting", ("b",))
    assert why("a,b,b!", delete_after_s=0) == ("waiting", ("b",))
    assert why("a", **EITHER) == ("grace", ("b",))
    assert why("a", is_disk_low=True, **EITHER) == ("freeing", ())
    assert why("a,b", delete_after_s=5) == ("delay", ())
    assert why("a,b", delete_after_s=1) == ("freeing", ())
    assert why("a,b", delete_after_s=1, is_deferred=True) == ("deferred", ())


def test_a_failure_is_known_by_its_code(why):
    assert why("a", failed=Failed(b"", b"", "any words", REFUSED, "b")) == ("refused", ("b",))
    assert why("a", failed=Failed(b"", b"", "b refused it: no")) == ("unreadable", ())
    undeleted = Failed(b"", b"", "any words", UNDELETED)
    assert why("a,b", failed=undeleted, delete_after_s=0) == ("undeletable", ())
