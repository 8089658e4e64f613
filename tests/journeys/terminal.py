"""A pseudo-terminal of 80 columns, and the text that stays on its screen."""

import fcntl
import os
import re
import termios
import threading
from contextlib import contextmanager, suppress

from tests.support import as_ordinary_user

_CONTROL = re.compile(r"(\r|\n|\x1b\[[0-9;?]*[A-Za-z])")


@contextmanager
def terminal(transcript):
    """Gives the `Popen` options for one process, and a thread that ends when it has ended.

    The thread appends all that the process writes to the file `transcript`.
    """
    master, slave = os.openpty()
    termios.tcsetwinsize(slave, (24, 80))
    recorder = threading.Thread(target=_record, args=(master, transcript), daemon=True)
    recorder.start()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    try:
        yield streams | {"start_new_session": True, "preexec_fn": _take_control}, recorder
    finally:
        os.close(slave)


def _take_control():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    as_ordinary_user()


def _record(master, transcript):
    # Reading fails with EIO once no process has the terminal open.
    with open(master, "rb", 0) as screen, transcript.open("ab", 0) as file, suppress(OSError):
        while written := screen.read(65536):
            file.write(written)


def left_on_screen(written):
    """The text without what was erased or overwritten. A long line stays one line."""
    lines, row, column = [""], 0, 0
    for part in _CONTROL.split(written):
        if part == "\r":
            column = 0
        elif part == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif part == "\x1b[2K":
            lines[row] = ""
        elif part == "\x1b[1A":
            row -= 1
        elif not part.startswith("\x1b"):
            line = lines[row].ljust(column)
            lines[row] = line[:column] + part + line[column + len(part) :]
            column += len(part)
    return "\n".join(lines)
