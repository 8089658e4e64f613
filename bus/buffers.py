"""A pool of large, page-aligned buffers. Reuse matters because a page fault costs more than a copy.

A buffer returns to the pool only when the last view of it is freed. So nobody can overwrite one
that ZeroMQ or a worker still reads.
"""

import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Callable

# A pooled buffer holds a usual packet with its headers and padding. Untouched pages cost nothing.
_POOLED_BYTES = 14 << 20
_SMALL_BYTES = 3 << 20
_Lease = ctypes.c_char * _POOLED_BYTES
_free: deque[mmap.mmap] = deque(maxlen=14)
# The pool serves the whole process, which may tune each new buffer for its operating system.
on_new_memory: list[Callable[[mmap.mmap], None]] = []


def take(size: int) -> memoryview:
    """A writable buffer of this size, with arbitrary contents."""
    if size <= _SMALL_BYTES:
        return memoryview(bytearray(size))
    if size > _POOLED_BYTES:
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    try:
        memory = _free.pop()
    except IndexError:
        memory = mmap.mmap(-1, _POOLED_BYTES, flags=mmap.MAP_PRIVATE)
        for tune in on_new_memory:
            tune(memory)
    lease = _Lease.from_buffer(memory)
    weakref.finalize(lease, _free.append, memory).atexit = False
    return memoryview(lease).cast("B")[:size]
