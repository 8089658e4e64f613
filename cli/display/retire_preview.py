"""Format what retiring a sink would do to one watch, as a line or as JSON."""

from xfer.base.errors import show
from xfer.base.units import counted, format_duration, format_size
from xfer.origin.inputs.send.job import Amount
from xfer.origin.inputs.watch.retire_preview import RetirePreview


def as_line(forecast: RetirePreview) -> str:
    def amount(of: Amount) -> str:
        return f"{counted(of.files, 'file')} ({format_size(of.size)})"

    where, stays = show(forecast.dir), amount(forecast.stays)
    if not forecast.sinks:
        return f"{where}: no sink would be left, so {stays} would stay, and nothing would ship."
    fate = f"moved to {show(forecast.move_to)}" if forecast.move_to else "deleted"
    delay = f" {format_duration(forecast.delay_s)} after their receipts" if forecast.delay_s else ""
    others = ", ".join(forecast.sinks)
    rest = f" Another {stays} would stay until confirmed." if forecast.stays.files else ""
    freed = amount(forecast.freed)
    return f"{where}: {freed} would be {fate}{delay}, on the receipts of {others}.{rest}"


def as_json(forecast: RetirePreview) -> dict[str, object]:
    return {
        "dir": show(forecast.dir),
        "freed_files": forecast.freed.files,
        "freed_bytes": forecast.freed.size,
        "staying_files": forecast.stays.files,
        "staying_bytes": forecast.stays.size,
    }
