"""Format what retiring a sink would do to one watch, as a line or as JSON."""

from xfer.base.errors import show
from xfer.base.units import counted, format_duration, format_size
from xfer.origin.inputs.send.job_and_tally import Amount
from xfer.origin.inputs.watch.retire_preview import RetirePreview


def as_line(preview: RetirePreview) -> str:
    def amount(of: Amount) -> str:
        return f"{counted(of.files, 'file')} ({format_size(of.size)})"

    where, stays = show(preview.dir), amount(preview.stays)
    if not preview.sinks:
        return f"{where}: no sink would be left, so {stays} would stay, and nothing would ship."
    fate = f"moved to {show(preview.move_to)}" if preview.move_to else "deleted"
    delay = f" {format_duration(preview.delay_s)} after their receipts" if preview.delay_s else ""
    others = ", ".join(preview.sinks)
    rest = f" Another {stays} would stay until confirmed." if preview.stays.files else ""
    freed = amount(preview.freed)
    return f"{where}: {freed} would be {fate}{delay}, on the receipts of {others}.{rest}"


def as_json(preview: RetirePreview) -> dict[str, object]:
    return {
        "dir": show(preview.dir),
        "freed_files": preview.freed.files,
        "freed_bytes": preview.freed.size,
        "staying_files": preview.stays.files,
        "staying_bytes": preview.stays.size,
    }
