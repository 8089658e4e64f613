"""Send storage units to sinks, and fetch them back, checked against the catalog's digests."""

import os
import time
from contextlib import suppress
from pathlib import Path

import xfer
from xfer.api import fetch
from xfer.base.errors import EXPECTED, XferError, cause, show
from xfer.catalog.storage import unit_table
from xfer.catalog.storage.directory import RECALLS, StoredFile, fingerprint_files, verify
from xfer.catalog.storage.local_catalog import LocalCatalog
from xfer.catalog.storage.unit_table import Unit
from xfer.fs import durable
from xfer.fs.paths import Fingerprint
from xfer.repair.job_and_tally import FetchKnownJob, KnownFile
from xfer.runtime import catalog_launcher

_FILES_PER_FETCH = 1000  # The most files that one fetch query may name.

Sinks = tuple[str, ...]


class SinkAway(XferError):
    """A send was interrupted or gave up on a sink, so trying further units now is pointless."""


def ship(local: LocalCatalog, batch: list[Unit], sinks: Sinks, timeout_s: float) -> dict[int, str]:
    """Send units, and record the sinks' receipts. Return what went wrong, by unit number.

    The send compares by checksum, so a sink that has a unit already hashes its copy again. A
    receipt is recorded only if the unit held its committed bytes before the send, and is unchanged
    after it.
    """
    problems: dict[int, str] = {}
    verified: dict[int, dict[str, Fingerprint]] = {}
    for unit in batch:
        with local.connect(False) as connection:
            files = unit_table.files_of(connection, unit.sunum)
        try:
            verified[unit.sunum] = verify(local.storage.path_of(unit.sunum), files, by_bytes=True)
        except EXPECTED as error:
            problems[unit.sunum] = cause(error)
    problems |= _send(local, list(verified), sinks, timeout_s)
    for sunum in verified.keys() - problems.keys():
        problems[sunum] = "it changed while it was sent"
        with suppress(OSError):
            if fingerprint_files(local.storage.path_of(sunum)) == verified[sunum]:
                del problems[sunum]
    if confirmed := list(verified.keys() - problems.keys()):
        now = time.time()
        with local.connect(True) as connection:
            for sink in sinks:
                unit_table.note_receipts(connection, confirmed, sink, now)
            for unit in batch:
                if unit.node != local.home.name and unit.sunum in confirmed:
                    unit_table.change(connection, unit.sunum, node=local.home.name)
            connection.commit()
    return problems


def _send(local: LocalCatalog, sunums: list[int], sinks: Sinks, timeout_s: float) -> dict[int, str]:
    """Send units, and return the problems. A failed send is halved to find the refused units."""
    if not sunums:
        return {}
    try:
        result = xfer.send(
            map(local.storage.path_of, sunums),
            sinks,
            home=local.home.path,
            into=local.storage.root.name,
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
        return _send(local, halves[0], sinks, timeout_s) | _send(local, halves[1], sinks, timeout_s)
    return dict.fromkeys(sunums, "some of its files were skipped") if result.skipped else {}


def recall(local: LocalCatalog, unit: Unit, files: list[StoredFile]) -> None:
    """Fetch an offline unit back from a sink. The caller must hold the unit's lock."""
    storage, what = local.storage, f"{unit.name} of {unit.series}"
    mapped = local.sinks_of(unit.tape_group) if unit.archive == 1 else ()
    sinks = [*(s for s in mapped if s in unit.receipts), *unit.receipts]
    if unit.node == local.home.name:
        sinks += mapped  # A restored database may have forgotten these sinks' receipts.
    if not sinks:
        has_expired = unit.archive != 1 and (unit.expires or float("inf")) <= time.time()
        why = "have expired" if has_expired else f"are not here, but at the node {unit.node}"
        if not has_expired and unit.node == local.home.name:
            why = f"are missing from {show(storage.root)}"
        raise XferError(f"the files of {what} {why}, and no archive has them.")
    with storage.locked(RECALLS + unit.sunum, wait=True):
        if storage.is_online(unit.sunum, unit.session):
            return  # Another process has just fetched it.
        draft, reasons = storage.recalling / unit.name, []
        for sink in dict.fromkeys(sinks):
            local.tell(f"fetching {what} from {sink}")
            # Files that one sink has delivered stay in the draft, and are not asked of the next.
            try:
                _fetch(local, unit, files, sink, draft)
                break
            except XferError as error:
                reasons.append(str(error).rstrip("."))
        else:
            raise XferError(f"{what} is offline, and cannot be fetched: {'; '.join(reasons)}.")
        verify(draft, files, by_bytes=False)
        durable.make_directories(storage.recalled)
        durable.write_file(storage.recalled / unit.name, b"")
        durable.replace(draft, storage.path_of(unit.sunum))
        if not catalog_launcher.due_file(local.home.path).exists():
            local.expect_work()


def _fetch(local: LocalCatalog, unit: Unit, files: list[StoredFile], sink: str, into: Path) -> None:
    there = f"{local.storage.root.name}/{unit.name}"

    def known(file: StoredFile) -> KnownFile:
        path, name = os.fsencode(f"{there}/{file.path}"), os.fsencode(file.path)
        sha256 = bytes.fromhex(file.sha256)
        return KnownFile(path, name, file.size, file.mode, file.mtime_ns, sha256)

    for start in range(0, len(files), _FILES_PER_FETCH):
        batch = tuple(map(known, files[start : start + _FILES_PER_FETCH]))
        job = FetchKnownJob(sink=sink, into=bytes(into), origin=unit.node, files=batch)
        fetch.perform(job, local.home.path)
