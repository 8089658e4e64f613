"""Threads take turns at one inode, and never wait for each other at different ones."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from xfer.origin.release.inode_lock import InodeLock


def test_a_second_thread_waits_only_for_the_same_inode_of_the_same_device():
    def enter(device, inode):
        with InodeLock("original", device, inode):
            return threading.get_ident()

    with ThreadPoolExecutor(3) as threads:
        with InodeLock("original", 1, 7):
            same = threads.submit(enter, 1, 7)
            threads.submit(enter, 1, 8).result(timeout=30)
            threads.submit(enter, 2, 7).result(timeout=30)
            with pytest.raises(TimeoutError):
                same.result(timeout=0.1)
        same.result(timeout=30)
