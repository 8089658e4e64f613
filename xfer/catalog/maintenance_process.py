"""The background process that ships and frees storage units.

`xfer/runtime/catalog_launcher.py` starts it with two arguments: the home, and `node` or `alone`. A
running node starts it whenever work is due. Where no node runs, a commit starts it alone, to make
one try at shipping.
"""

import fcntl
import math
import os
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from xfer.base.errors import EXPECTED, cause, sentence
from xfer.catalog.api import to_stderr
from xfer.catalog.storage.directory import names_in
from xfer.catalog.storage.local_catalog import LocalCatalog
from xfer.catalog.storage.maintenance import RETRY_S, StorageMaintenance
from xfer.config.home import Home
from xfer.fs import durable
from xfer.runtime import catalog_launcher

# Short, because the process holds the home's lock while it waits for a sink.
_ALONE_PATIENCE_S = 10.0


def _for_node(local: LocalCatalog, lock: int) -> None:
    """Ship and free all that is due, and then tell the node when the next round is due."""
    home, root = local.home.path, local.storage.root

    def has_news() -> bool:
        if is_due := catalog_launcher.is_due(home):
            catalog_launcher.postpone(home)
        return is_due

    fcntl.flock(lock, fcntl.LOCK_EX)
    catalog_launcher.postpone(home)
    for other in set(names_in(root.parent)) - {root.name}:
        if (root.parent / other / ".locks").exists():
            to_stderr(f"this node maintains only the catalog {local.name}, not units in {other}.")
    maintenance = StorageMaintenance(local, True, math.inf, to_stderr)
    maintenance.run(has_news, retries=True)
    catalog_launcher.bring_forward(home, maintenance.next_s - time.time())
    if maintenance.has_failed or maintenance.in_use or names_in(local.storage.creating):
        catalog_launcher.bring_forward(home, RETRY_S)


def _alone(local: LocalCatalog, lock: int) -> None:
    """Ship, and go on while commits add work. Nothing is freed without a node.

    A commit that finds the lock taken only moves the lock file's mtime, and relies on this loop.
    """
    seen = None

    def has_news() -> bool:
        nonlocal seen
        before, seen = seen, os.fstat(lock).st_mtime_ns
        return before != seen

    while has_news() and durable.lock(lock, fcntl.LOCK_EX):
        StorageMaintenance(local, False, _ALONE_PATIENCE_S, to_stderr).run(has_news)
        fcntl.flock(lock, fcntl.LOCK_UN)


def main() -> NoReturn:
    home, is_for_node = Path(sys.argv[1]), sys.argv[2] == "node"

    def end_with_the_node() -> None:
        os.read(0, 1)
        os._exit(1)

    def give_way_to_a_node() -> None:
        while not catalog_launcher.is_awaited(home):
            time.sleep(0.1)
        os._exit(1)

    ending = end_with_the_node if is_for_node else give_way_to_a_node
    threading.Thread(target=ending, daemon=True).start()
    try:
        with closing(LocalCatalog(Home(home), None, lambda _: None)) as local:
            local.make_root()
            with durable.opened(local.maintenance_lock, os.O_RDWR | os.O_CREAT) as lock:
                (_for_node if is_for_node else _alone)(local, lock)
    except EXPECTED as error:
        to_stderr(f"cannot ship or free the catalog's units: {sentence(cause(error))}")
        os._exit(1)
    os._exit(0)
