"""Claim a notice, and check it and its files. This runs in a worker, and may read for long."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from xfer.config.model import Watch
from xfer.config.notice_names import NoticeNames
from xfer.formats import notices
from xfer.formats.events import Announced
from xfer.formats.notices.model import FileCheck, FileFault, Notice
from xfer.formats.packet.digests import ALGORITHMS, Algorithm
from xfer.fs import durable, filesystems, linux
from xfer.fs.paths import fingerprint, fingerprint_ignoring_ctime, lies_in, status_text
from xfer.origin.inputs.notice import nested_notices
from xfer.origin.inputs.notice.rename_and_reply import finish_rename, has_writer
from xfer.origin.originals import ancestors

_UNFINISHED_S = 10.0
_TICK_S = 0.02  # A second write within one tick of the kernel's clock moves no time.
_SMALL_BYTES = 64 << 10
_PROC = b"_proc"


class Claim(Struct, eq=False):
    """A notice that awaits its verdict. Only one thread uses a claim at a time."""

    path: bytes  # Within the watch, and without a suffix.
    suffix: bytes  # The suffix that the notice has now.
    settle_s: float
    postponements: int = 0
    taken_up_s: float = 0.0
    claimed_s: float | None = None
    is_wary: bool = False  # Its files were hashed once in vain, so ask about writers first.
    seen: tuple[tuple[int, int, int], float] | None = None  # Its text's version, and since when.
    checks: list[FileCheck] = []
    missing: int = 0


class ExaminedNotice(Struct):
    """A notice that is ready to be judged, with the checks of its files."""

    notice: Notice
    checks: list[FileCheck]
    members: list[Announced]  # Its files, synced and digested. Empty if the notice is bad.


def examine(
    watch: Watch, claim: Claim, name: str, objection: Callable[[bytes], str], now_s: float
) -> ExaminedNotice | None:
    """Returns None if the notice cannot be judged yet. Raises FileNotFoundError if it has gone."""
    directory, first = os.path.split(plain := os.path.join(watch.dir, claim.path))
    notice = notices.read(directory, first, claim.suffix)
    if not _is_written(claim, notice, plain + claim.suffix, now_s) or not _claim(claim, plain):
        return None
    source, began_ns = plain + claim.suffix, time.time_ns()
    claim.claimed_s = now_s if claim.claimed_s is None else claim.claimed_s
    prefix = claim.path.removesuffix(first)
    quiet_ns = max(claim.settle_s, _TICK_S) * 1e9
    checks, claim.checks = notices.check(directory, notice, claim.checks), []
    if absent := [c.file.path for c in checks if c.fault and c.fault.kind == "missing"]:
        names = NoticeNames(watch)
        mistaken = [path for path in absent if names.parts(prefix + path) == (prefix + path, b"")]
        if nested_notices.reclaim(directory, notice, mistaken):
            return None
    for at, check in enumerate(checks):
        path, status = prefix + check.file.path, check.status
        if reason := not check.fault and objection(path):
            check = checks[at] = FileCheck(check.file, None, FileFault("unreadable", reason))
        elif status and (
            abs(began_ns - status.st_ctime_ns) < quiet_ns
            # Otherwise `_secure` asks, so that a small file is opened once less.
            or ((claim.is_wary or _is_costly(check)) and has_writer(os.path.join(watch.dir, path)))
        ):
            continue
        claim.checks.append(check)
    faults = [check.fault for check in claim.checks if check.fault]
    claim.missing = len(faults)
    is_patient = claim.suffix == _PROC and now_s < claim.claimed_s + watch.wait_s
    is_bad = notice.refusal or any(not (is_patient and fault.may_yet_come) for fault in faults)
    members: list[Announced] | None = []
    if not is_bad:
        is_whole = not faults and len(claim.checks) == len(checks)
        members = _secure(watch, name, claim.path, checks) if is_whole else None
        claim.is_wary |= is_whole and members is None
    if members is None:
        return None
    with durable.opened(source, durable.READ) as fd:
        durable.sync(fd)
        status = os.fstat(fd)
        is_same = fingerprint_ignoring_ctime(status) == fingerprint_ignoring_ctime(notice.status)
        if not is_same or filesystems.has_writer(fd):
            return None
    for above in (path for path in ancestors(source) if lies_in(path, watch.dir)):
        durable.sync_path(above)  # A power loss must not undo the claim but keep the verdict.
    notice.status = status
    return ExaminedNotice(notice, checks, members)


def digest_of(source: bytes, status: os.stat_result, algorithm: Algorithm) -> bytes | None:
    """The file's digest, or None unless the file still has that status after it is read."""
    with durable.opened(source, durable.READ) as fd:
        return _digest(fd, status, algorithm)


def _digest(fd: int, status: os.stat_result, algorithm: Algorithm) -> bytes | None:
    digest = algorithm.of_file(fd, 0, status.st_size)
    return digest if fingerprint(os.fstat(fd)) == fingerprint(status) else None


def _is_written(claim: Claim, notice: Notice, source: bytes, now_s: float) -> bool:
    """Whether the notice is finished. One that seems cut short must stay unchanged for longer."""
    version = fingerprint_ignoring_ctime(notice.status)  # Our own claim moves its ctime.
    if claim.seen is None:
        claim.seen = version, now_s - claim.settle_s
    elif claim.seen[0] != version:
        claim.seen = version, now_s
    is_new = claim.suffix in (b"", _PROC)
    quiet_s = max(claim.settle_s, _UNFINISHED_S if notice.is_unfinished and is_new else 0)
    return now_s >= claim.seen[1] + quiet_s - 1e-3 and not has_writer(source)


def _claim(claim: Claim, plain: bytes) -> bool:
    """Rename the notice to `_proc`. Returns False while an earlier notice has that name."""
    if claim.suffix == _PROC:  # Where a rename is a link and an unlink, a crash can come between.
        finish_rename(plain)
        with suppress(FileNotFoundError, FileExistsError):
            if os.path.samestat(os.lstat(plain), os.lstat(plain + _PROC)):
                durable.rename_new(None, plain, None, plain + _PROC)
    elif not claim.suffix:
        try:
            durable.rename_new(None, plain, None, plain + _PROC)
        except FileExistsError:
            return False
        claim.suffix = _PROC
    return True


def _is_costly(check: FileCheck) -> bool:
    """Whether judging this file too early could give a wrong verdict, or waste much reading."""
    is_large = check.status is not None and check.status.st_size > _SMALL_BYTES
    return bool(check.fault or check.file.checksums or is_large)


def _secure(watch: Watch, name: str, by: bytes, checks: list[FileCheck]) -> list[Announced] | None:
    """Digest and sync the files. None if one has a writer, or has changed since its check."""
    algorithm, members = ALGORITHMS[watch.algorithm], []
    prefix = by.removesuffix(os.path.basename(by))
    barriers: dict[int, durable.SyncBarrier] = {}
    directories: set[bytes] = set()
    top = os.path.join(watch.dir, b"")
    try:
        for check in checks:
            path, status = prefix + check.file.path, check.status
            assert status is not None
            parent = (source := top + path).rpartition(b"/")[0] or b"/"
            while parent not in directories and lies_in(parent, watch.dir):
                directories.add(parent)
                with durable.opened(parent, durable.DIRECTORY) as fd:
                    if (device := os.fstat(fd).st_dev) not in barriers:
                        barriers[device] = durable.SyncBarrier(fd, len(checks))
                    barriers[device].add(fd)
                parent = os.path.dirname(parent)
            fd = os.open(source, durable.READ)
            try:
                is_written = not _is_costly(check) and filesystems.has_writer(fd)
                if is_written or (digest := _digest(fd, status, algorithm)) is None:
                    return None
                linux.stop_watching(fd)
                barriers.get(status.st_dev, barriers[device]).add(fd)
            finally:
                os.close(fd)
            members.append(Announced(name, path, source, status_text(status), digest.hex(), by))
    except (FileNotFoundError, NotADirectoryError):
        return None
    for barrier in barriers.values():
        durable.SyncBarrier.wait(barrier)
    return members
