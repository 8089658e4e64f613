"""Run a child process as another user, who has no account and no capabilities.

The interpreter, the checkout and the test's directory may lie below a directory that only root can
enter. So the child gets a mount namespace of its own, in which each such directory is covered by
one that holds only what the child needs. No permission changes, and no other process sees this.
"""

import ctypes
import os
import stat
import sys
import tempfile
from pathlib import Path

NODE, PRODUCER = 61001, 61002  # Each is a uid, and the gid of that user's own group.
SHARED_GROUP = 61000

_CHECKOUT = Path(__file__).resolve().parents[2]
_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MNT_DETACH = 2
_libc = ctypes.CDLL(None, use_errno=True)


def become_node_user(scratch):
    """For `preexec_fn`. The child can reach xfer, its interpreter and the directory `scratch`."""
    _check(_libc.unshare(_CLONE_NEWNS))
    _mount("none", "/", _MS_REC | _MS_PRIVATE)
    needed = {scratch, *_installation()}
    _detach_other_tests_mounts(needed)
    os.umask(0o022)
    for path in needed:
        for directory in reversed(path.parents):
            if not directory.stat().st_mode & stat.S_IXOTH:
                _cover(directory, needed)
    os.setgroups([SHARED_GROUP])
    os.setgid(NODE)
    os.setuid(NODE)


def _installation():
    yield from (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
    yield from (_CHECKOUT / package for package in ("bus", "cli", "xfer"))
    link = Path(sys.executable)
    while link.is_symlink():
        link = link.parent / link.readlink()
        yield link.parent.resolve()


def _cover(directory, needed):
    """Mount over the directory one that anybody can enter, with the entries that are needed."""
    names = {path.relative_to(directory).parts[0] for path in needed if directory in path.parents}
    entries = {directory / name: os.open(directory / name, os.O_PATH) for name in names}
    _mount("tmpfs", directory, 0, kind=b"tmpfs", options=b"mode=755")
    for entry, fd in entries.items():
        entry.mkdir()
        _mount(f"/proc/self/fd/{fd}", entry, _MS_BIND | _MS_REC)
        os.close(fd)


def _detach_other_tests_mounts(needed):
    """This namespace's copies would keep their file systems alive after they are unmounted."""
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        point = Path(os.fsdecode(line.split()[1]))
        is_needed = any(point.is_relative_to(path) or path.is_relative_to(point) for path in needed)
        if point.is_relative_to(tempfile.gettempdir()) and not is_needed:
            _libc.umount2(bytes(point), _MNT_DETACH)  # It may have gone with its parent.


def _mount(source, target, flags, kind=None, options=None):
    paths = os.fsencode(source), os.fsencode(target)
    _check(_libc.mount(*paths, kind, ctypes.c_ulong(flags), options))


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
