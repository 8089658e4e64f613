"""The simulated users: producers, consumers, people who run `send`, and couriers of disks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random

from scenarios.simulation.kernel import Kernel, Process
from scenarios.simulation.layout import ASSUME_CLOSED_S, INBOX, OUT, Flow
from scenarios.simulation.machine import Machine
from scenarios.simulation.oracle import Oracle
from scenarios.simulation.volume import Inode, Volume
from xfer.base.errors import EXPECTED
from xfer.origin.inputs.send.job_and_tally import SendJob, SendTally
from xfer.runtime import tasks
from xfer.runtime.apply_config import NodeRuntime
from xfer.runtime.control.requests import CarryRequest, Request, SendRequest, Task

PIECE_BYTES = 8 << 10  # The most that a packet holds in the simulation, in place of 8 MiB.
_DISK = b"disk"
_DRAFT = f"{OUT}/draft"  # No node takes a step while this file exists.


@contextmanager
def by_hand(kernel: Kernel, machine: Machine) -> Iterator[None]:
    """Run a user's file operations with the disk faults suspended, since those are for xfer."""
    host = machine.host
    fails_next_sync, host.fails_next_sync = host.fails_next_sync, False
    free_bytes = {volume: volume.free_bytes for volume in host.volumes()}
    for volume in free_bytes:
        volume.make_room()
    with kernel.running(Process(host)):
        yield
    host.fails_next_sync = fails_next_sync
    for volume, before in free_bytes.items():
        volume.free_bytes = before


def sync_up_from(kernel: Kernel, path: Path) -> None:
    for inode in (kernel.find(each) for each in (path, *path.parents) if each.exists()):
        inode.write_back()
        inode.volume.sync_directory(inode)


class Producer:
    """Writes files at an origin. Each write is synced at once, so only xfer can lose it."""

    def __init__(self, flow: Flow, machine: Machine, kernel: Kernel, oracle: Oracle) -> None:
        self._flow, self._machine, self._kernel, self._oracle = flow, machine, kernel, oracle
        self._random = kernel.random
        self._paths: list[str] = []
        self._unfinished: dict[str, int] = {}
        self._serial = 0
        self._has_events = self._random.random() < 0.8

    def add(self) -> None:
        directory = self._random.choice(["", "", "a/", "a/b/"])
        self._paths.append(f"{self._flow.origin}/{directory}{len(self._paths):02}.dat")
        self.rewrite(self._paths[-1])

    def rewrite(self, path: str | None = None) -> None:
        path, random = path or self._random.choice(self._paths), self._random
        file = Path(OUT, path)
        with by_hand(self._kernel, self._machine):
            file.parent.mkdir(parents=True, exist_ok=True)
            if path in self._unfinished:
                self._write(path, fd := self._unfinished.pop(path), self._content(), is_more=True)
            elif file.exists() and (way := random.choice(["", "over", "on"])):
                status, fd = file.stat(), os.open(file, os.O_WRONLY)
                size = status.st_size if way == "over" else None
                self._write(path, fd, self._content(size), is_more=way == "on")
                if way == "over" and random.random() < 0.5 and self._may_hide_write():
                    os.utime(fd, ns=(0, status.st_mtime_ns))
            else:
                fd = os.open(_DRAFT, os.O_WRONLY | os.O_CREAT)
                self._write(path, fd, self._content())
                os.rename(_DRAFT, file)
                if self._keeps_open():
                    self._unfinished[path] = fd
            sync_up_from(self._kernel, file)
            if path not in self._unfinished:
                os.close(fd)
        self._hint(file)

    def on_power_loss(self) -> None:
        """Do nothing: this producer is assumed to reopen its files before the node starts."""

    def _keeps_open(self) -> bool:
        return self._random.random() < 0.1

    def _may_hide_write(self) -> bool:
        return True

    def _hint(self, file: Path) -> None:
        if self._has_events and (runtime := self._machine.runtime):
            self._machine.tasks.append(partial(runtime.node.origin.watches.hint, [bytes(file)]))

    def finish(self) -> None:
        for path in list(self._unfinished):
            self.rewrite(path)

    def _content(self, size: int | None = None) -> bytes:
        """Make new content. It starts with a serial number, so none is a prefix of another."""
        random = self._random
        self._serial += 1
        large = random.randint(PIECE_BYTES + 1, 4 * PIECE_BYTES)
        size = size or random.choice([12, 300, 300, 3000, PIECE_BYTES, large, large])
        return b"%08d" % self._serial + random.randbytes(size - 8)

    def _write(self, path: str, fd: int, data: bytes, is_more: bool = False) -> None:
        inode = self._kernel.inode_of(fd)
        os.pwrite(fd, data, len(inode.data) if is_more else 0)
        inode.write_back()
        self._oracle.wrote(self._flow, path.encode(), inode, inode.data)


class Consumer:
    """Takes delivered files out of a sink's inbox, and tells the oracle."""

    def __init__(self, machine: Machine, kernel: Kernel, oracle: Oracle) -> None:
        self._machine, self._kernel, self._oracle = machine, kernel, oracle

    def take_all(self) -> None:
        inbox = self._machine.host.volume.root.entries.get(INBOX[1:].encode())
        for _, inode in list(inbox.walk() if inbox else ()):
            self.take(inode)

    def take(self, inode: Inode) -> None:
        file = Path(os.fsdecode(inode.path()))
        with by_hand(self._kernel, self._machine):
            is_private = any(part.startswith(".xfer") for part in file.parts)
            if file.is_relative_to(INBOX) and not is_private and file.is_file():
                path = bytes(file.relative_to(INBOX))
                self._oracle.took(self._machine.name, path, file.read_bytes())
                file.unlink()
                sync_up_from(self._kernel, file)


class Errand:
    """A command that runs against a node, and dies with the node."""

    def __init__(self, machine: Machine, request: Request) -> None:
        self._machine, self._runtime = machine, machine.runtime
        self._task: Task | None = None
        machine.act(partial(self._begin, request))

    def is_over(self) -> bool:
        is_dead = self._machine.runtime is not self._runtime
        return is_dead or self._task is None or self._task.progress.is_done

    def outcome(self) -> object:
        """Return the command's result, once it has ended and its events are safely logged."""
        runtime = self._machine.runtime
        is_logged = runtime and runtime is self._runtime and runtime.node.bus.is_synced()
        return self._task.progress if self._task and is_logged and self.is_over() else None

    def abandon(self) -> None:
        if self._task and not self.is_over():
            self._machine.act(lambda _, abandon=self._task.abandon: abandon())  # type: ignore[misc]

    def _begin(self, request: Request, runtime: NodeRuntime) -> None:
        try:
            self._task = tasks.begin(runtime, request, self._machine.report)
        except EXPECTED:
            self._task = None


class Sender:
    """Runs `send` again whenever the previous one has ended."""

    def __init__(
        self, flow: Flow, machine: Machine, kernel: Kernel, oracle: Oracle, timeout_s: float
    ) -> None:
        self._flow, self._machine, self._kernel, self._oracle = flow, machine, kernel, oracle
        self._timeout_s = timeout_s
        self._errand: Errand | None = None
        # Whether the running send may deliver files and yet have to keep them.
        self._may_defer = False

    def interrupt(self) -> None:
        if self._errand:
            self._errand.abandon()
            self._may_defer = False

    def review(self) -> None:
        """Tell the oracle when a move has run to its end, with an answer from every sink."""
        if self._errand and self._errand.is_over():
            self._oracle.moving.discard(self._flow.origin)
        tally = self._errand.outcome() if self._errand and self._may_defer else None
        if isinstance(tally, SendTally):
            if not any(sink.given_up for sink in tally.sinks.values()):
                self._oracle.move_ended(self._flow.origin)
            self._may_defer = False

    def go_on(self) -> None:
        flow = self._flow
        if self._machine.runtime and (self._errand is None or self._errand.is_over()):
            self._oracle.excuse_repeats(flow.origin, even_waiting=False)
            if flow.is_atomic and not self._machine.is_busy():
                self._remove_orphans()
            if flow.unseen and flow.frees:
                self._may_defer = True
                self._oracle.move_began(flow.origin)
            paths = (f"{OUT}/.".encode(),)
            job = SendJob(
                paths=paths,
                move=flow.frees,
                checksum=True,
                atomic=flow.is_atomic,
                algorithm=flow.digest,
                timeout_s=self._timeout_s,
                assume_closed_s=ASSUME_CLOSED_S,
            )
            self._errand = Errand(self._machine, SendRequest(job, tuple(flow.sinks)))

    def _remove_orphans(self) -> None:
        """Remove files left under private names, on which an atomic send would keep failing."""
        for path in self._oracle.orphans_at(self._flow.origin):
            with by_hand(self._kernel, self._machine):
                os.unlink(path)
                sync_up_from(self._kernel, Path(os.fsdecode(path)))


class Courier:
    """Carries one disk back and forth between two machines."""

    def __init__(self, ends: list[Machine], random: Random, new_disk: Callable[[], Volume]) -> None:
        self._ends, self._random, self._new_disk = ends, random, new_disk
        self._disk = new_disk()
        self._errand: Errand | None = None

    def lose_the_disk(self) -> None:
        if self._errand is None:
            self._disk = self._new_disk()

    def go_on(self) -> None:
        here, there = self._ends
        if self._errand is None and here.runtime and _DISK not in here.host.mounts:
            here.host.mounts[_DISK] = self._disk
            self._errand = Errand(here, CarryRequest(b"/" + _DISK, there.name))
        elif self._errand and self._errand.is_over():
            # The disk is unplugged without being unmounted.
            here.host.mounts.pop(_DISK).lose_power(self._random)
            self._ends, self._errand = [there, here], None
