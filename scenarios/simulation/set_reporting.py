"""Patch the packer of atomic sets, so that it tells the oracle what each set holds."""

from bus.keys import SecretKey
from scenarios.simulation.oracle import Oracle
from scenarios.simulation.standins import Patch
from xfer.formats.packet.manifest import Header
from xfer.origin.ship import packing, set_packing


def patches_for(oracle: Oracle) -> list[Patch]:
    make = set_packing.SetPacker.make

    def make_and_tell(
        self: set_packing.SetPacker, header: Header, key: SecretKey, number: int, utc_us: int
    ) -> packing.BuiltPacket:
        made = make(self, header, key, number, utc_us)
        if made.contents:
            files = (r for r in made.contents.readings if r.original.kind == "file")
            oracle.sealed({r.original.path: r.digest.hex() for r in files}, header.notice)
        return made

    return [(set_packing.SetPacker, "make", make_and_tell)]
