"""The page's secret, which is the first part of each path that tells of files.

A cookie would not do, because a browser sends it to every port of the host, and so to a server
that another user runs there. `xfer status` imports this module, so it imports little.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from xfer import durable

_SECRET_BYTES = 16


def secret_of(home: Path) -> str:
    """It lasts through restarts. One that is missing, damaged or open to others is replaced."""
    file = home / "page.secret"
    with suppress(FileNotFoundError):
        secret = file.read_text("latin-1").strip()
        is_whole = re.fullmatch(f"[0-9a-f]{{{2 * _SECRET_BYTES}}}", secret)
        if is_whole and not file.stat().st_mode & 0o077:
            return secret
    secret = os.urandom(_SECRET_BYTES).hex()
    durable.write_file(file, f"{secret}\n".encode(), 0o600)
    return secret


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
