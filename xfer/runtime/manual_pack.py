"""Make packets for `xfer pack`, without a node, with the code that a send uses."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from random import SystemRandom

from msgspec import structs

from bus.clock import Clock
from bus.link.messages import PACKET_LIMIT
from bus.names import Ids
from bus.signed_streams import Topic
from xfer.base.actions import OnReport, Report
from xfer.base.errors import XferError, cause, show
from xfer.config.home import Home
from xfer.formats.packet.jar import ENTRY_LIMIT
from xfer.formats.packet.manifest import Header, header_of
from xfer.fs import durable
from xfer.fs.paths import lies_in
from xfer.origin.inputs.scan import Problem, Scanner, report_of
from xfer.origin.originals import Original, advice, find_roots
from xfer.origin.ship import packing
from xfer.origin.ship.packing import HasChanged, Packer, ShipmentSettings, SmallFilePacker

_ONE_JAR = "Give --output a directory, to get as many packets as it takes."


class ManualPacker:
    """Writes the jars of one `xfer pack`. They are addressed to no sink."""

    def __init__(self, home: Home, algorithm: str, on_report: OnReport) -> None:
        self._home, self._on_report = home, on_report
        self._settings = ShipmentSettings(Topic(home.name), algorithm)
        self._clock = Clock()
        self._clock.utc_us = time.time_ns() // 1000
        self._ids = Ids(self._clock, SystemRandom())

    def into_jar(self, paths: Sequence[bytes], output: Path) -> None:
        originals: list[Original] = []
        size = 0
        for batch in self._scan(paths, output):
            originals += batch
            size += sum(original.size for original in batch)
            if size > PACKET_LIMIT or len(originals) > ENTRY_LIMIT:
                limits = f"{PACKET_LIMIT >> 20} MiB and {ENTRY_LIMIT:,} entries"
                raise XferError(f"a packet holds at most {limits}. {_ONE_JAR}")
        if originals:
            header = structs.replace(self._header(originals), packets=1)
            self._write(header, SmallFilePacker(originals), lambda _: output, is_all=True)

    def into_directory(self, paths: Sequence[bytes], output: Path) -> None:
        for batch in self._scan(paths, output):
            for originals in packing.in_shipments(batch):
                while originals:
                    header = self._header(originals)
                    packer = packing.packer(originals, fills_holes=True)
                    originals = self._write(header, packer, partial(_numbered_jar, output, header))

    def _header(self, originals: list[Original]) -> Header:
        shipment = f"{self._home.name}/{self._ids.next()}"
        plan = structs.replace(self._settings.plan(originals, ()), shipment=shipment, inboxes=())
        return header_of(plan, self._settings.topic, self._home.key.public)

    def _scan(self, paths: Sequence[bytes], output: Path) -> Iterator[list[Original]]:
        roots, failures = find_roots(paths, b"", move=False)
        self._report(failures)
        own = os.path.realpath(bytes(output))
        for found in Scanner(roots, bytes(self._home.path)):
            self._report(found.problems)
            yield [original for original in found.originals if not lies_in(original.source, own)]

    def _write(
        self, header: Header, packer: Packer, file_of: Callable[[int], Path], is_all: bool = False
    ) -> list[Original]:
        """Write one shipment's packets. Return the originals that did not fit in its manifest."""
        spare: list[Original] = []
        for number in range(header.packets):
            try:
                made = packer.make(header, self._home.key, number, self._clock.utc_us)
            except (OSError, HasChanged) as error:
                self._report([packer.originals()[0].failed(advice(error))])
                for written in range(number):
                    file_of(written).unlink()
                break
            if contents := made.contents:
                changed = [original.changed() for original in contents.changed]
                self._report([*contents.failed, *changed])
                spare = contents.spare
                if spare and is_all:
                    raise XferError(f"a manifest holds at most 4 MiB. {_ONE_JAR}")
                if not contents.readings:
                    break
            self._save(file_of(number), made.jar)
        return spare

    def _save(self, file: Path, jar: memoryview) -> None:
        try:
            durable.make_directories(file.parent)
            durable.write_file(file, jar, replace=False)
        except OSError as error:
            text = f"cannot write {show(file)}: {cause(error)}. Choose another --output."
            raise XferError(text) from None
        self._on_report(Report("result", show(file)))

    def _report(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            self._on_report(report_of(problem))


def _numbered_jar(directory: Path, header: Header, number: int) -> Path:
    return directory / f"{header.shipment.replace('/', '.')}.{number:06d}.jar"
