"""Judge an examined notice, and make the events that log its verdict. Runs in a worker."""

import os

from xfer.base.errors import XferError, show
from xfer.base.units import counted
from xfer.formats import notices
from xfer.formats.events import Faulted, Judged, OfNotice, Renamed
from xfer.formats.packet.digests import ALGORITHMS
from xfer.fs.paths import status_text
from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex
from xfer.origin.inputs.notice import rename_and_reply
from xfer.origin.inputs.notice.claim_and_check import Claim, ExaminedNotice
from xfer.origin.inputs.notice.selector import NoticeSelector
from xfer.origin.ship import set_packing

_REASON_CHARS = 2000


def judge(
    selector: NoticeSelector, claim: Claim, found: ExaminedNotice, name: str, times_us: list[int]
) -> list[OfNotice]:
    """Returns the events, with the verdict last. A shove that fails raises, and changes nothing.

    `times_us` are the time at which the notice was claimed, and the present time.
    """
    watch, record = selector.watch, selector.record
    notice, plain = found.notice, os.path.join(watch.dir, claim.path)
    was, is_shoved = plain + claim.suffix, claim.suffix != b"_proc"
    prefix = claim.path.removesuffix(os.path.basename(plain))
    paths = [prefix + check.file.path for check in found.checks]
    top = os.path.join(watch.dir, b"")
    sources = [top + path for path in paths]

    def fault(path: bytes, why: str) -> Faulted:
        return Faulted(name, path, top + path, why, claim.path)

    faults = [fault(prefix + c.file.path, c.fault.cause) for c in found.checks if c.fault]
    reason = str(notice.refusal or "") or summary(faults) or _past_limit([*paths, claim.path])
    verdict, received = "bad" if reason else "done", record.received(sources)
    if is_shoved and reason:
        raise XferError(f"{show(was)} cannot be shoved: {reason}")
    if is_shoved:
        _check_none_is_under_way(record, found, {e.notice for e in received.values()})
    else:
        faults += [fault(p, "it was received before") for p in paths if top + p in received]
    if faults and not reason:
        verdict, reason = "duplicate", summary(faults)
    answer = None
    if reason:
        claimed_s, now_s = (us / 1e6 for us in times_us)
        is_explained = notice.refusal or any(check.fault for check in found.checks)
        failure = "" if is_explained else reason
        answer = notices.reply(notice, found.checks, claimed_s, now_s, failure)
    judged = Judged(
        name,
        claim.path,
        selector.name_for(verdict, claim.path),
        verdict,
        watch.dir,
        was,
        status_text(notice.status),
        digest=ALGORITHMS[watch.algorithm].of(notice.text).hex(),
        algorithm=watch.algorithm,
        files=len(paths),
        claimed_us=times_us[0],
        reason=reason[:_REASON_CHARS],
        reply=rename_and_reply.draft(was, answer),
        shoved=is_shoved,
    )
    renamed = [Renamed(name, claim.path, was, judged.source)] if is_shoved else []
    return [*(faults if reason else found.members), *renamed, judged]


def summary(faults: list[Faulted]) -> str:
    if not faults:
        return ""
    more = f" (and {counted(len(faults) - 1, 'more file')} at fault)" if faults[1:] else ""
    return f"{show(faults[0].path)}: {faults[0].reason}{more}"


def _past_limit(paths: list[bytes]) -> str:
    try:
        set_packing.check_size(len(paths), sum(map(len, paths)))
    except XferError as error:
        return str(error)
    return ""


def _check_none_is_under_way(
    record: NoticeDeliveriesIndex, found: ExaminedNotice, earlier: set[str]
) -> None:
    """Raise if an earlier set has a listed file, which it could free before this set is read."""
    digests = {member.source: member.digest for member in found.members}
    for member in (member for notice in sorted(earlier) for member in record.members(notice)):
        if digests.get(member.source) == member.digest:
            raise XferError(
                f"{show(member.source)} is still on its way under an earlier notice. "
                "Shove this one when that has arrived."
            )
