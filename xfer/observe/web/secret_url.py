"""The page's secret, which is the first part of each path that tells of files.

A cookie would not do, because a browser sends it to every port of the host, and so to a server
that another user runs there. `xfer status` imports this module, so it imports little.
"""

import os
from contextlib import suppress
from pathlib import Path

from xfer.fs import durable

_SECRET_BYTES = 16


def new_secret() -> str:
    """One for each time that the port is bound.

    While the port was free, another user may have bound it, and been sent the last secret by a
    page that was left open.
    """
    return os.urandom(_SECRET_BYTES).hex()


def publish_url(home: Path, url: str) -> None:
    durable.write_file(_url_file(home), f"{url}\n".encode(), 0o600, synced=False)


def withdraw_url(home: Path) -> None:
    with suppress(OSError):
        _url_file(home).unlink()


def published_url(home: Path) -> str:
    """Where the home's running node serves the page. It is empty if no page is served."""
    with suppress(OSError):
        return _url_file(home).read_text("latin-1").strip()
    return ""


def _url_file(home: Path) -> Path:
    return home / "page.url"
