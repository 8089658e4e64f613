"""`python -m scenarios.notices.dying STEP ARGUMENTS`: xfer, killed with SIGKILL at that step."""

import os
import signal
import sys
from importlib import import_module
from typing import Any

# For each step: a module, a function in it, and whether the kill comes before or after its call.
STEPS = {
    "claimed": ("xfer.notices", "check", "before"),
    "checked": ("xfer.source.noticing.verdicts", "judge", "after"),
    "logged": ("xfer.source.noticing.marking", "mark", "before"),
    "renamed": ("xfer.source.noticing.marking", "mark", "after"),
    "shipping": ("xfer.source.sets", "_check_whole", "after"),
    "deleting": ("xfer.durable", "take_away", "after"),
    "drafted": ("xfer.source.noticing.reviewing", "Completed", "before"),
    "answered": ("xfer.source.noticing.reviewing", "Finished", "before"),
}
SINK_STEPS = {
    "delivered": ("xfer.sink.entering", "lines_for", "before"),
    "waiting": ("xfer.stages.picking", "Job", "before"),
    "unzipped": ("xfer.stages.gunzip", "_publish", "after"),
}
OWN_INBOX_STEPS = {
    "linked": ("xfer.sink.borrowing", "_check_copy", "after"),
    "intended": ("xfer.sink.commit", "_publish", "before"),
    "released": ("xfer.source.freeing", "_delete", "before"),
}


def main() -> None:
    from cli.main import main as xfer

    where, name, when = (STEPS | SINK_STEPS | OWN_INBOX_STEPS)[sys.argv.pop(1)]
    call = getattr(module := import_module(where), name)

    def die(*arguments: Any) -> None:
        if when == "after":
            call(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(module, name, die)
    xfer()


if __name__ == "__main__":
    main()
