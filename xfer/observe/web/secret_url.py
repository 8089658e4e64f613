"""The page's secret, which starts every URL path that reveals anything about files.

A cookie would not be safe, because a browser sends it to every port of the host, and so to any
server that another user runs there. `xfer status` imports this module, so its imports must stay
light.
"""

import os
from contextlib import suppress
from pathlib import Path

from xfer.fs import durable

_SECRET_BYTES = 16
_URL_FILE = "page.url"


def new_secret() -> str:
    """Make a secret. A new one is needed each time that the port is bound.

    While the port was free, another user may have bound it, and a page that was left open may have
    sent that user the previous secret.
    """
    return os.urandom(_SECRET_BYTES).hex()


def publish_url(home: Path, url: str) -> None:
    durable.write_file(home / _URL_FILE, f"{url}\n".encode(), 0o600, synced=False)


def withdraw_url(home: Path) -> None:
    with suppress(OSError):
        (home / _URL_FILE).unlink()


def published_url(home: Path) -> str:
    """Return the URL at which the home's running node serves the page, or "" if it does not."""
    with suppress(OSError):
        return (home / _URL_FILE).read_text("latin-1").strip()
    return ""
