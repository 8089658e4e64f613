"""All that the API must leave as it found it."""

import gc
import os
import resource
import signal
from pathlib import Path


def this_process():
    """A set, so that a test can ask what is new. Earlier tests' threads may end meanwhile."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return {
        *(("descriptor", name) for name in os.listdir("/proc/self/fd")),
        *(("thread", name) for name in os.listdir("/proc/self/task")),
        *(("child", pid) for pid in children),
        *((n, signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)),
        (gc.get_threshold(), gc.get_freeze_count() > 0, os.sched_getscheduler(0)),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    }
