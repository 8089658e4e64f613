"""What the tests share."""

import ctypes
import os
import random
import shutil
import time
from pathlib import Path

from msgspec import structs

from bus.keys import SecretKey
from bus.signed_streams import Topic
from scenarios import network
from xfer.formats.packet.manifest import header_of
from xfer.origin.inputs.scan import Scanner
from xfer.origin.originals import find_roots
from xfer.origin.ship import packing

MIB = 1 << 20
KEY = SecretKey(b"k" * 32)
TOPIC = Topic("summit", ("archive",))

_PR_CAPBSET_DROP = 24
_PERMISSION_OVERRIDES = {"dac_override": 1, "dac_read_search": 2, "fowner": 3, "lease": 28}
_prctl = ctypes.CDLL(None).prctl
# Does what `as_ordinary_user` does. It is quicker, since a `preexec_fn` copies the whole process.
_DROPPED = ",".join(f"-{name}" for name in _PERMISSION_OVERRIDES)
AS_ORDINARY_USER = () if os.geteuid() else (shutil.which("setpriv"), f"--bounding-set={_DROPPED}")


def as_ordinary_user():
    """For a child process, so that permissions bind it even when the tests run as root."""
    if os.geteuid() == 0:
        for capability in _PERMISSION_OVERRIDES.values():
            assert _prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) == 0


def wait_until(condition, *limits, **named_limits):
    """A condition may run a command or list a large tree, so it gets only a third of the time."""

    def is_met():
        started = time.monotonic()
        if condition():
            return True
        time.sleep(2 * (time.monotonic() - started))
        return False

    network.wait_until(is_met, *limits, **named_limits)


def write(path, content=b"data", mode=None):
    """`content` may be a size, for that many random bytes."""
    path = Path(os.fsdecode(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(random.randbytes(content) if isinstance(content, int) else content)
    if mode is not None:
        path.chmod(mode)
    return path


def one_line(result, status):
    """The only line of a failure's message."""
    assert result.returncode == status, result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("xfer: ")
    return line


def shipment(number=1, origin="summit"):
    return f"{origin}/{number:014x}-00000000"


def scan(*paths):
    roots, failures = find_roots([os.fsencode(path) for path in paths], b"", move=False)
    assert not failures
    return [original for found in Scanner(roots, b"") for original in found.originals]


def header(originals=(), sinks=("archive",), number=1, origin="summit", algorithm="xxh3"):
    terms = packing.ShipmentSettings(Topic(origin, sinks), algorithm)
    plan = structs.replace(terms.plan(originals, sinks), shipment=shipment(number, origin))
    return header_of(plan, terms.topic, KEY.public)


def packer(*paths, **options):
    """Returns a function that makes the nth packet."""
    originals = scan(*paths)
    made, first = packing.packer(originals), header(originals, **options)
    return lambda number: made.make(first, KEY, number, time.time_ns() // 1000)


def pack(*paths, **options):
    return packer(*paths, **options)(0)


class Crash(BaseException):
    """Ends a worker at once, as kill -9 would."""
