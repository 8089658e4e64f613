"""Choose a home for an ssh receiver, and delete the homes that have long been unused.

There is one for each sender and directory, under `ssh/` in the user's own xfer home. So a receiver
does not depend on a node that runs there, and finds what it had staged when the send is run again.
A receiver locks `NAME.claim` until its sender has gone, and the home itself until it has exited.
"""

import fcntl
import itertools
import os
import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import IO

from xfer.config.home import Home, host_name, lock_in_home
from xfer.fs import durable, walk_by_path
from xfer.runtime.ssh.protocol import ReceiverRequest, name_ending
from xfer.sink.stores.directory.inbox import Inbox, remove_staging

MOST_HOMES = 200
# This file in a home names its staging directory in the inbox, which is deleted with the home.
_STAGING = "staging"
_is_home = re.compile(r"[0-9a-f]{16}-\d+").fullmatch


def claim_home(users_home: Path, wanted: ReceiverRequest, inbox: bytes) -> tuple[Home, IO[bytes]]:
    """Lock and return the first home that no other send uses, with its claim.

    If that home's last receiver is still exiting, this waits for it.
    """
    homes = users_home / "ssh"
    if not homes.is_dir():
        durable.make_directories(users_home, 0o700)
        durable.make_directories(homes, 0o700)
    # The host's name is included, because several hosts may share the user's home directory.
    purpose = repr((os.uname().nodename, wanted.name, wanted.key, inbox))
    paths = (homes / f"{sha256(purpose.encode()).hexdigest()[:16]}-{n}" for n in itertools.count())
    while not (claim := _claim(path := next(paths))):
        pass
    if not path.exists():
        _delete_unused(homes)
    home = Home(path)
    with (path / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    if not home.name.endswith(ending := name_ending(home.key.public)):
        home.rename(host_name()[:50] + ending)
        home.unlock()
        home = Home(path)
    if not home.try_lock():
        raise home.in_use()
    if inbox and not (path / _STAGING).exists():
        staging = Inbox(Path(os.fsdecode(inbox)), home.name).staging
        durable.write_file(path / _STAGING, bytes(staging))
    return home, claim


def _claim(home: Path) -> IO[bytes] | None:
    """Lock the home's claim file and return it, or return None if another receiver has it."""
    file = home.with_suffix(".claim")
    claim = file.open("ab")
    with suppress(FileNotFoundError):
        is_locked = lock_in_home(home.parent.parent, claim.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        # If the name leads to another file now, the home was deleted meanwhile.
        if is_locked and os.path.samestat(os.fstat(claim.fileno()), file.stat()):
            return claim
    claim.close()
    return None


def _delete_unused(homes: Path) -> None:
    """Make room for one more home. The least recently used go, unless a receiver is in them."""
    found = [path for path in homes.iterdir() if _is_home(path.name)]
    for home in sorted(found, key=_last_used_s, reverse=True)[MOST_HOMES - 1 :]:
        with suppress(OSError):
            if claim := _claim(home):
                with claim, (home / "lock").open("ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Rename it first, so that a crash leaves no half-deleted home in use.
                    durable.replace(home, home.with_suffix(".gone"))
                    walk_by_path.discard(home.with_suffix(".empty"))  # A dry run's inbox.
                    home.with_suffix(".claim").unlink()
    for remains in homes.glob("*.gone"):
        with suppress(OSError):
            staging = Path(os.fsdecode((remains / _STAGING).read_bytes()))
            # The file may be damaged, so delete only what looks like a staging directory.
            if staging.match(".xfer/*.staging"):
                remove_staging(staging)
        walk_by_path.discard(remains)


def _last_used_s(home: Path) -> float:
    """The index's mtime shows the last use, because each clean stop saves the ledger there."""
    times = [0.0]
    for part in (home, home / "index"):
        with suppress(OSError):
            times.append(part.stat().st_mtime)
    return max(times)
