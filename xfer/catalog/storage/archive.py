"""Send storage units to sinks, and fetch them back, checked against the catalog's digests."""

import os
import time
from contextlib import suppress
from pathlib import Path

import xfer
from xfer.api import fetch
from xfer.base.errors import EXPECTED, XferError, cause, show
from xfer.catalog.storage import unit_table
from xfer.catalog.storage.directory import RECALLS, StoredFile, survey, verify
from xfer.catalog.storage.local_catalog import LocalCatalog
from xfer.catalog.storage.unit_table import Unit
from xfer.fs import durable
from xfer.fs.paths import Fingerprint
from xfer.repair.job import FetchKnownJob, KnownFile
from xfer.runtime import catalog_launcher

_LOT_FILES = 1000  # The most files that one fetch query may name.

Sinks = tuple[str, ...]


class SinkAway(XferError):
    """A send was interrupted or gave up on a sink, so trying further units now is pointless."""


def ship(site: LocalCatalog, lot: list[Unit], sinks: Sinks, timeout_s: float) -> dict[int, str]:
    """Send units, and record the sinks' receipts. Return what went wrong, by unit number.

    The send compares by checksum, so a sink that has a unit already hashes its copy again. A
    receipt is recorded only if the unit held its committed bytes before the send, and is unchanged
    after it.
    """
    problems: dict[int, str] = {}
    sound: dict[int, dict[str, Fingerprint]] = {}
    for unit in lot:
        with site.connect(False) as connection:
            files = unit_table.files_of(connection, unit.sunum)
        try:
            sound[unit.sunum] = verify(site.storage.path_of(unit.sunum), files, by_bytes=True)
        except EXPECTED as error:
            problems[unit.sunum] = cause(error)
    problems |= _send(site, list(sound), sinks, timeout_s)
    for sunum in sound.keys() - problems.keys():
        problems[sunum] = "it changed while it was sent"
        with suppress(OSError):
            if survey(site.storage.path_of(sunum)) == sound[sunum]:
                del problems[sunum]
    if confirmed := list(sound.keys() - problems.keys()):
        now = time.time()
        with site.connect(True) as connection:
            for sink in sinks:
                unit_table.note_receipts(connection, confirmed, sink, now)
            for unit in lot:
                if unit.node != site.home.name and unit.sunum in confirmed:
                    unit_table.change(connection, unit.sunum, node=site.home.name)
            connection.commit()
    return problems


def _send(site: LocalCatalog, sunums: list[int], sinks: Sinks, timeout_s: float) -> dict[int, str]:
    """Send units, and return the problems. A failed send is halved to find the refused units."""
    if not sunums:
        return {}
    try:
        result = xfer.send(
            map(site.storage.path_of, sunums),
            sinks,
            home=site.home.path,
            into=site.storage.root.name,
            checksum=True,
            digest="sha256",
            timeout=timeout_s,
        ).wait()
    except xfer.SendFailed as error:
        if error.result.interrupted or any(s.given_up for s in error.result.sinks.values()):
            raise SinkAway(str(error)) from None
        if len(sunums) == 1:
            return {sunums[0]: str(error)}
        halves = sunums[: len(sunums) // 2], sunums[len(sunums) // 2 :]
        return _send(site, halves[0], sinks, timeout_s) | _send(site, halves[1], sinks, timeout_s)
    return dict.fromkeys(sunums, "some of its files were skipped") if result.skipped else {}


def recall(site: LocalCatalog, unit: Unit, files: list[StoredFile]) -> None:
    """Fetch an offline unit back from a sink. The caller must hold the unit's lock."""
    storage, what = site.storage, f"{unit.name} of {unit.series}"
    mapped = site.sinks_of(unit.tape_group) if unit.archive == 1 else ()
    sinks = [*(s for s in mapped if s in unit.receipts), *unit.receipts]
    if unit.node == site.home.name:
        sinks += mapped  # A restored database may have forgotten these sinks' receipts.
    if not sinks:
        has_expired = unit.archive != 1 and (unit.expires or float("inf")) <= time.time()
        why = "have expired" if has_expired else f"are not here, but at the node {unit.node}"
        if not has_expired and unit.node == site.home.name:
            why = f"are missing from {show(storage.root)}"
        raise XferError(f"the files of {what} {why}, and no archive has them.")
    with storage.locked(RECALLS + unit.sunum, wait=True):
        if storage.is_online(unit.sunum, unit.session):
            return  # Another process has just fetched it.
        draft, reasons = storage.recalling / unit.name, []
        for sink in dict.fromkeys(sinks):
            site.tell(f"fetching {what} from {sink}")
            # Files that one sink has delivered stay in the draft, and are not asked of the next.
            try:
                _fetch(site, unit, files, sink, draft)
                break
            except XferError as error:
                reasons.append(str(error).rstrip("."))
        else:
            raise XferError(f"{what} is offline, and cannot be fetched: {'; '.join(reasons)}.")
        verify(draft, files, by_bytes=False)
        durable.make_directories(storage.recalled)
        durable.write_file(storage.recalled / unit.name, b"")
        durable.replace(draft, storage.path_of(unit.sunum))
        if not catalog_launcher.due_file(site.home.path).exists():
            site.expect_work()


def _fetch(site: LocalCatalog, unit: Unit, files: list[StoredFile], sink: str, into: Path) -> None:
    there = f"{site.storage.root.name}/{unit.name}"
    known = [
        KnownFile(
            os.fsencode(f"{there}/{file.path}"),
            os.fsencode(file.path),
            file.size,
            file.mode,
            file.mtime_ns,
            bytes.fromhex(file.sha256),
        )
        for file in files
    ]
    for start in range(0, len(known), _LOT_FILES):
        lot = tuple(known[start : start + _LOT_FILES])
        job = FetchKnownJob(sink=sink, into=bytes(into), origin=unit.node, files=lot)
        fetch.perform(job, site.home.path)
