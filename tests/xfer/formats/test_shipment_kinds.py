"""A plan's optional keys decide its kind, and the kind is never stored."""

import msgspec
import pytest

from bus.signed_streams import Topic
from xfer.formats.events import Planned
from xfer.formats.shipment_kinds import AtomicSet, Child, Delivery, Query, Reply, kind_of, notice_of
from xfer.ledger.fold import OpenShipment


def plan(**keys):
    return Planned("summit/1", ("archive",), "xxh3", **keys)


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({}, Delivery()),
        ({"packets": 9, "restores": "1", "beside": True}, Delivery()),
        ({"set_files": 3, "set_bytes": 70}, AtomicSet(3, 70, False, False)),
        ({"set_files": 3, "notice": True, "lent": b"/a.ready"}, AtomicSet(3, 0, True, True)),
        (
            {"inherits": ("a/1",), "onward_to": ("b",), "came_by": ("a",)},
            Child(ancestors=("a/1",), onward_to=("b",), came_by=("a",)),
        ),
        ({"asks": "audit"}, Query(is_fetch=False)),
        ({"asks": "fetch"}, Query(is_fetch=True)),
        ({"answers": "archive/2"}, Reply("archive/2")),
    ],
)
def test_a_plan_has_the_kind_that_its_keys_show(keys, kind):
    assert kind_of(plan(**keys)) == kind


@pytest.mark.parametrize("keys", [{"asks": "audit"}, {"answers": "a/1"}, {"inherits": ("a/1",)}])
def test_a_plan_with_the_keys_of_another_kind_is_never_taken_for_a_set(keys):
    assert kind_of(plan(set_files=2, **keys)) == kind_of(plan(**keys))


def test_only_a_set_has_a_notice_and_that_is_its_last_file():
    plans = plan(set_files=3, notice=True), plan(set_files=3), plan(notice=True)
    assert [list(notice_of(kind_of(each))) for each in plans] == [[2], [], []]


def test_an_open_shipment_keeps_its_kind_but_does_not_store_it():
    shipment = OpenShipment(Topic("summit", ("archive",)), plan(set_files=2))
    stored = msgspec.msgpack.encode(shipment)
    assert shipment.kind is shipment.kind == AtomicSet(2, 0, False, False)
    assert msgspec.msgpack.encode(shipment) == stored
