"""Start another Python with this one's import path. This module itself imports little."""

import os
import sys


def command(module: str, *arguments: object) -> list[str]:
    """A command that calls the module's `main`, which finds the arguments in `sys.argv`."""
    # With its usual threshold, the cycle collector would run often during the imports, in vain.
    code = (
        f"import gc, sys; gc.set_threshold(50_000); sys.path[:] = {list(map(str, sys.path))!a}; "
        f"from {__name__} import open_closed_streams; open_closed_streams(); "
        f"from {module} import main; main()"
    )
    return [sys.executable, "-P", "-c", code, *map(str, arguments)]


def open_closed_streams() -> None:
    """Put /dev/null on each standard descriptor that was closed when this process started.

    The next file to be opened would otherwise get that number, and with it all stray output.
    """
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(null := os.open(os.devnull, os.O_RDWR), fd)
            os.set_inheritable(fd, True)
            if null != fd:
                os.close(null)
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r", closefd=False))
