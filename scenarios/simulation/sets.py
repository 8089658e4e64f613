"""Tell the oracle what each atomic set holds."""

from bus.keys import SecretKey
from scenarios.simulation.oracle import Oracle
from scenarios.simulation.standins import Patch
from xfer.packet.manifest import Header
from xfer.source import packing, sets


def patches_for(oracle: Oracle) -> list[Patch]:
    make = sets.SetCargo.make

    def make_and_tell(
        self: sets.SetCargo, header: Header, key: SecretKey, number: int, utc_us: int
    ) -> packing.Made:
        made = make(self, header, key, number, utc_us)
        if made.contents:
            files = (r for r in made.contents.readings if r.original.kind == "file")
            oracle.sealed({r.original.path: r.digest.hex() for r in files}, header.notice)
        return made

    return [(sets.SetCargo, "make", make_and_tell)]
