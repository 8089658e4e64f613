"""Run xfer, and kill it with SIGKILL at a named step. The arguments are STEP, and then xfer's."""

import os
import signal
import sys
from importlib import import_module
from typing import Any

# For each step: a module, a function in it, and whether the kill comes before or after its call.
STEPS = {
    "claimed": ("xfer.formats.notices", "check", "before"),
    "checked": ("xfer.origin.inputs.notice.judgement", "judge", "after"),
    "logged": ("xfer.origin.inputs.notice.rename_and_reply", "mark", "before"),
    "renamed": ("xfer.origin.inputs.notice.rename_and_reply", "mark", "after"),
    "shipping": ("xfer.origin.ship.set_packing", "_check_whole", "after"),
    "deleting": ("xfer.fs.durable", "take_away", "after"),
    "drafted": ("xfer.origin.inputs.notice.lifecycle", "Completed", "before"),
    "answered": ("xfer.origin.inputs.notice.lifecycle", "Finished", "before"),
}
SINK_STEPS = {
    "delivered": ("xfer.sink.pipeline.enqueue", "lines_for", "before"),
    "waiting": ("xfer.sink.pipeline.job_picker", "StageJob", "before"),
    "unzipped": ("xfer.sink.pipeline.gunzip_step", "_publish", "after"),
}
OWN_INBOX_STEPS = {
    "linked": ("xfer.sink.stores.directory.local_copy_staging", "_check_copy", "after"),
    "intended": ("xfer.sink.stores.directory.commit", "_publish", "before"),
    "released": ("xfer.origin.release.delete", "_delete", "before"),
}


def main() -> None:
    from cli.main import main as xfer

    where, name, when = (STEPS | SINK_STEPS | OWN_INBOX_STEPS)[sys.argv.pop(1)]
    call = getattr(module := import_module(where), name)

    def die(*arguments: Any, **keywords: Any) -> None:
        if when == "after":
            call(*arguments, **keywords)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(module, name, die)
    xfer()


if __name__ == "__main__":
    main()
