"""Shared code for the commands that steer a node, such as `pause` and `cancel`."""

import glob
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from cli.common import Printer, existing_home

if TYPE_CHECKING:
    from xfer.base.actions import OnReport
    from xfer.config.home import Home
    from xfer.runtime.control.client import P
    from xfer.runtime.control.requests import Performable, Verb
    from xfer.runtime.tasks.steering import SteeringProgress

_PRINT = Printer()


def steer(
    verb: "Verb", targets: Iterable[bytes] = (), priority: int = 5, on_report: "OnReport" = _PRINT
) -> "SteeringProgress":
    from xfer.runtime.control.requests import SteerRequest
    from xfer.runtime.tasks.steering import SteeringProgress

    request = SteerRequest(verb, tuple(targets), priority, operator())
    hint = "`xfer status` shows what is in force"
    return submit_order(existing_home(), request, SteeringProgress, hint, on_report)


def submit_order(
    home: "Home", request: "Performable", kind: "type[P]", hint: str, on_report: "OnReport" = _PRINT
) -> "P":
    """Send the request, and return once the node has logged it. Raise if the node has not.

    After an interruption, the error includes `hint`, which tells the user how to see the outcome.
    """
    from xfer.base.actions import Report
    from xfer.base.errors import XferError
    from xfer.runtime.run_request import perform

    def handle_report(report: Report) -> None:
        if report.kind == "problem":
            raise XferError(report.text)
        on_report(report)

    done, was_interrupted = perform(home, request, kind, handle_report)
    if was_interrupted or done is None:
        raise XferError(f"interrupted. {hint}.")
    return done


def operator() -> str:
    """Return the user's name, which the log records with each of these commands."""
    return os.environ.get("SUDO_USER") or os.environ.get("USER", "")


def peer_or_watch(text: str) -> bytes:
    """Return a peer's name as it is, or a watch's directory resolved. A directory has a slash."""
    return os.path.realpath(os.fsencode(text)) if "/" in text else os.fsencode(text)


def files_or_shipments(texts: Iterable[str]) -> list[bytes]:
    """Return each shipment's name as it is, and each path or glob as resolved paths."""
    from bus.names import is_shipment
    from xfer.base.errors import XferError, show

    targets = []
    for text in texts:
        if is_shipment(text):
            targets.append(text.encode())
            continue
        paths = [text] if os.path.lexists(text) else _expanded(text)
        if not paths:
            raise XferError(f"{show(text)}: no such file. Give its path, or a shipment's name.")
        targets += map(_resolved, map(os.fsencode, paths))
    return targets


def _expanded(pattern: str) -> list[str]:
    """Expand a glob as a shell would. Python's `**` would follow symlinks, and recurse."""
    from xfer.fs import walk_by_path

    def is_visible(entry: os.DirEntry[str]) -> bool:
        return not entry.name.startswith(".")

    def enters(entry: os.DirEntry[str]) -> bool:
        return is_visible(entry) and os.access(entry, os.R_OK | os.X_OK)

    parts = pattern.split("/")
    found = ["/" if pattern.startswith("/") else "."]
    for index, part in enumerate(parts):
        directories = list(filter(os.path.isdir, found))
        if part == "**":
            below = (entry for top in directories for entry in walk_by_path.walk(top, enters))
            if index < len(parts) - 1:  # Only a directory can hold the rest of the pattern.
                below = (entry for entry in below if entry.is_dir(follow_symlinks=False))
            found = directories + [entry.path for entry in below if is_visible(entry)]
        elif part:
            found = [
                os.path.join(top, name)
                for top in directories
                for name in glob.glob(part, root_dir=top)
            ]
        else:
            found = directories
    return list(dict.fromkeys(found))


def _resolved(path: bytes) -> bytes:
    """Resolve the path, except for a final symlink to a file, which is shipped as a symlink."""
    if os.path.isdir(path):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
