"""Atomic sets in the workload: has watches order them, and tells the oracle what each holds."""

from collections.abc import Sequence
from types import SimpleNamespace

from msgspec import structs

from bus.keys import SecretKey
from scenarios.simulation.layout import Flow
from scenarios.simulation.oracle import Oracle
from scenarios.simulation.standins import Patch
from xfer.events import Planned
from xfer.packet.manifest import Header
from xfer.source import packing, sets, watcher
from xfer.source.originals import Original


def patches_for(flows: dict[str, Flow], oracle: Oracle) -> list[Patch]:
    """A watch of an atomic flow ships as one set all that it finds ready together."""
    make = sets.SetCargo.make

    def flow_of(originals: Sequence[Original]) -> Flow:
        return flows[originals[0].path.split(b"/")[0].decode()]

    def in_lots(originals: list[Original], *limits: int) -> list[list[Original]]:
        is_set = originals and flow_of(originals).is_atomic
        return [originals] if is_set else list(packing.in_lots(originals, *limits))

    def cargo(originals: list[Original], growing: bool) -> packing.Cargo:
        if flow_of(originals).is_atomic:
            return sets.SetCargo([sets.Group(originals)])
        return packing.cargo(originals, growing)

    class Terms(packing.Terms, frozen=True):
        def plan(
            self,
            originals: Sequence[Original],
            sinks: tuple[str, ...],
            compare: tuple[str, ...] = (),
        ) -> Planned:
            flow, plain = flow_of(originals), packing.Terms(*structs.astuple(self))
            if not flow.is_atomic:
                return plain.plan(originals, sinks, compare)
            # A notice is never freed.
            return sets.make(plain, [sets.Group([*originals])], sinks, compare, not flow.frees)[0]

    def make_and_tell(
        self: sets.SetCargo, header: Header, key: SecretKey, number: int, utc_us: int
    ) -> packing.Made:
        made = make(self, header, key, number, utc_us)
        if made.contents:
            files = (r for r in made.contents.readings if r.original.kind == "file")
            oracle.sealed({r.original.path: r.digest.hex() for r in files}, header.notice)
        return made

    return [
        (watcher, "packing", SimpleNamespace(in_lots=in_lots, cargo=cargo)),
        (watcher, "Terms", Terms),
        (sets.SetCargo, "make", make_and_tell),
    ]
