"""Back up and restore an origin's home, or a sink's home and inbox."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from scenarios.simulation.kernel import Process
from scenarios.simulation.layout import INBOX
from scenarios.simulation.machine import HOME, Machine
from scenarios.simulation.users import by_hand

if TYPE_CHECKING:
    from scenarios.simulation.world import World

_INBOX = Path(INBOX)
# A sink takes a second to record its count of receipts, and a simulated tick may be long.
_COUNTED_WITHIN_S = 8.0


class Saved(NamedTuple):
    mode: int
    mtime_ns: int
    data: bytes | None  # None for a directory.


Backup = dict[Path, Saved]


def back_up(machine: Machine, top: Path) -> Backup:
    """Take a snapshot of a top-level directory, including what is not yet synced."""
    root = machine.host.volume.root.entries.get(top.name.encode())
    found = root.walk(bytes(top) + b"/") if root else ()
    return {
        Path(os.fsdecode(path)): Saved(i.mode, i.mtime_ns, None if i.is_directory else i.data)
        for path, i in found
    }


def put_back(world: "World", machine: Machine, top: Path, backup: Backup) -> None:
    """Kill the node, and replace a directory by its backup. The current xfer.toml is kept."""
    machine.kill()
    configuration = {p: s for p, s in back_up(machine, top).items() if p == HOME / "xfer.toml"}
    with by_hand(world.kernel, machine):
        shutil.rmtree(top)
        top.mkdir()
        for path, saved in (backup | configuration).items():
            if saved.data is None:
                path.mkdir(exist_ok=True)
            else:
                path.write_bytes(saved.data)
                os.utime(path, ns=(saved.mtime_ns, saved.mtime_ns))
            path.chmod(saved.mode)
    machine.host.volume.flush()
    if top == HOME:
        world.log_damage.on_restore(machine)


class SinkBackups:
    """Backs up sinks, and restores each soon after the first delivery that its backup lacks.

    Each sink is restored at most once, so that every alarm belongs to one restore.
    """

    def __init__(self, world: "World") -> None:
        self._world, self._oracle = world, world.oracle
        self._backups: dict[Machine, dict[Path, Backup]] = {}
        # The process and time of each sink's latest delivery since its backup.
        self._delivered: dict[Machine, tuple[Process, float]] = {}
        self.due: set[str] = set()

    def make(self, machine: Machine) -> None:
        if machine in self._backups or self._world.log_damage.is_unrepaired(machine):
            return
        if _INBOX / ".xfer" in back_up(machine, _INBOX):
            tops = self._world.random.choice([[HOME, _INBOX], [HOME, _INBOX], [_INBOX], [HOME]])
            self._backups[machine] = {top: back_up(machine, top) for top in tops}

    def on_delivery(self, machine: Machine) -> None:
        world = self._world
        if machine in self._backups:
            if machine not in self._delivered:
                self.due.add(machine.name)
                delay_s = world.random.choice([0, 1, _COUNTED_WITHIN_S, 2 * _COUNTED_WITHIN_S])
                world.later(delay_s, partial(self._restore, machine))
            self._delivered[machine] = machine.process, world.now_s

    def _restore(self, machine: Machine) -> None:
        world, backups = self._world, self._backups[machine]
        world.faults.note("restored sink", machine, *map(str, backups))
        self.due.remove(machine.name)
        if HOME not in backups and not self._has_counted_receipts(machine):
            self._oracle.may_not_notice.update((o, machine.name) for o in world.layout.flows)
        machine.kill()
        with self._oracle.restoring(machine.name):
            for top, backup in backups.items():
                put_back(world, machine, top, backup)

    def _has_counted_receipts(self, machine: Machine) -> bool:
        """Say whether the sink has had time to record its count of receipts.

        Until it has, the manual allows a restore of the inbox alone to go unnoticed.
        """
        process, at_s = self._delivered[machine]
        has_lived = not process.is_dead and self._world.now_s >= at_s + _COUNTED_WITHIN_S
        return has_lived and not machine.is_busy()
