"""The interface of a step, which does a stage's work. Built-in stages and commands implement it.

`cli` hands a node its built-in stages by name, so that a transfer imports none of them.
"""

import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from xfer.base.errors import XferError, show
from xfer.config.toml_tables import Table
from xfer.fs import durable
from xfer.fs.walk_by_descriptor import SUBDIRECTORY


class PermanentFailure(XferError):
    """A failure that another try would only repeat. Any other exception is retried."""


class DeliveredFile(Struct, frozen=True):
    """A file in an inbox, as a step is given it."""

    origin: str
    shipment: str
    inbox: Path
    path: bytes  # Within the inbox, as it was delivered.
    digest: str  # The digest of the delivered file, as `ALGORITHM:HEX`.
    current: bytes  # What to work on: `path`, or what an earlier stage made of it.
    shoved: bool = False  # The step is to run anew, even if it has processed these bytes before.
    is_notice: bool = False
    # The path of the last file that a stage made from any version of this one, such as `a` from an
    # earlier `a.gz`. A step may move that file aside for its new output. This is empty if there is
    # none, or if an origin has also delivered a file to that path.
    made_before: bytes = b""

    @property
    def file(self) -> Path:
        return self.inbox / os.fsdecode(self.current)

    @contextmanager
    def opened(self) -> Iterator[tuple[int, int]]:
        """Open the file's directory and the file, following no symlink."""
        *directories, name = self.current.split(b"/")
        directory = durable.Descriptor(os.open(self.inbox, durable.DIRECTORY))
        for each in directories:
            directory = durable.Descriptor(os.open(each, SUBDIRECTORY, dir_fd=directory.fd))
        if not stat.S_ISREG(os.lstat(name, dir_fd=directory.fd).st_mode):
            raise PermanentFailure(f"{show(self.current)} is no longer a regular file")
        with durable.opened(name, durable.READ, dir_fd=directory.fd) as fd:
            yield directory.fd, fd


class Step:
    """The base class of steps. A subclass implements `run`."""

    # If true, `run` gets the files of an atomic set together, once all passed the stages before.
    # Files that passed this stage in an earlier shipment are left out.
    takes_sets = False

    def wants(self, current: bytes) -> bool:
        """Whether this step is for a file of that name. Any other file passes at once."""
        return True

    def run(self, files: Sequence[DeliveredFile]) -> Mapping[bytes, bytes] | None:
        """Do one file or one set, durably, or raise. Several threads may be in here at once.

        After a crash it is called again, perhaps for work that it had finished. It may return, for
        a `path`, another file in the inbox that later stages are to get instead.
        """
        raise NotImplementedError


# Makes a step from the node's home and the stage's table in xfer.toml, where it takes its keys.
# It must change nothing, since `xfer check` calls it too.
Builtin = Callable[[Table, Path], Step]
