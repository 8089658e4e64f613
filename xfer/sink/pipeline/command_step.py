"""A stage that runs a program on each file. Nothing that it starts outlives it, or the node."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from xfer.base.errors import XferError, cause, show
from xfer.base.units import format_duration
from xfer.config.model import Stage
from xfer.config.stage_settings import PLACEHOLDER
from xfer.sink.pipeline.step_interface import DeliveredFile, Step

_KEPT_BYTES = 1000
_POLL_EVERY_S = 0.05
# This shell leads the command's process group, and kills the group when its input ends. That
# happens however the node dies.
_GROUP_LEADER = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0")


class Command(Step):
    """Runs the stage's `command` on one file, within its time limit."""

    def __init__(self, stage: Stage, home: Path) -> None:
        self._words, self._timeout_s, self._home = stage.command, stage.timeout_s, home
        if not any("{path}" in word for word in self._words):
            self._words += ("{path}",)

    def run(self, files: Sequence[DeliveredFile]) -> None:
        (file,) = files
        with file.opened():
            pass
        # The path is absolute, so no program takes it for an option.
        values = {"path": str(file.file), "origin": file.origin}
        words = [PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in self._words]
        with _group() as group:
            try:
                process = subprocess.Popen(
                    [os.path.expanduser(words[0]), *words[1:]],
                    stdin=DEVNULL,
                    stdout=DEVNULL,
                    stderr=PIPE,
                    # Not the inbox, where a sender could plant files that the program loads.
                    cwd=self._home,
                    env=_environment(file),
                    process_group=group,
                )
            except OSError as error:
                raise XferError(f"cannot run {show(words[0])}: {cause(error)}") from None
            with process:
                try:
                    said, status = _follow(process, time.monotonic() + self._timeout_s)
                finally:
                    process.kill()  # The program may have left the group.
        if status != 0:
            text = said.decode(errors="replace").strip()
            raise XferError(f"{self._ending(status)}: {text}" if text else self._ending(status))

    def _ending(self, status: int | None) -> str:
        if status is None:
            return f"it ran past its time limit of {format_duration(self._timeout_s)}"
        return f"exit status {status}" if status > 0 else f"killed by signal {-status}"


def _environment(file: DeliveredFile) -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
    return inherited | {
        "XFER_PATH": str(file.file),
        "XFER_INBOX": str(file.inbox),
        "XFER_ORIGIN": file.origin,
        "XFER_SHIPMENT": file.shipment,
        "XFER_DIGEST": file.digest,
        "XFER_SHOVED": "yes" if file.shoved else "",
    }


@contextmanager
def _group() -> Iterator[int]:
    with subprocess.Popen(
        _GROUP_LEADER, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0
    ) as leader:
        try:
            yield leader.pid
        finally:
            # The group's id cannot be reused until its leader has been waited for.
            with suppress(OSError):
                os.killpg(leader.pid, signal.SIGKILL)


def _follow(process: "subprocess.Popen[bytes]", deadline_s: float) -> tuple[bytes, int | None]:
    """The end of the process's stderr, and its status if it ended in time.

    The end of the pipe is not waited for, because a child of the process may keep it open.
    """
    assert process.stderr is not None
    said, fd = b"", process.stderr.fileno()
    with selectors.DefaultSelector() as selector:
        selector.register(fd, selectors.EVENT_READ)
        while (left_s := deadline_s - time.monotonic()) > 0:
            status = process.poll()
            if selector.select(min(left_s, _POLL_EVERY_S) if status is None else 0):
                if not (part := os.read(fd, 1 << 20)):
                    break
                said = (said + part)[-_KEPT_BYTES:]
            if status is not None:
                return said, status
    with suppress(subprocess.TimeoutExpired):
        process.wait(max(0, deadline_s - time.monotonic()))
    return said, process.returncode
