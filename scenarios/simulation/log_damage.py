"""Damage streams of a node's log, which the node must repair from a neighbour's copy."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from scenarios.simulation.machine import HOME, Machine
from scenarios.simulation.users import by_hand, sync_up_from
from scenarios.simulation.volume import Change, Inode
from xfer.ledger.log import damage_check

if TYPE_CHECKING:
    from scenarios.simulation.world import World

_LOG = HOME / "log"
_RECORDED_WITHIN_S = 15.0  # A node checks its log every few seconds, and a tick may be long.


class _Damage(NamedTuple):
    file: Path
    sound: bytes  # The stream's content before the damage.


class LogDamage:
    """Injects the damage, and tracks which streams have yet to be repaired."""

    def __init__(self, world: "World") -> None:
        self._world, self._random = world, world.random
        self._unrepaired: dict[Machine, list[_Damage]] = {}
        # Machines whose record of their streams' lengths may be out of date, each with the time
        # since which its node has been running.
        self._unrecorded: dict[Machine, float] = {}

    def inflict(self, machine: Machine) -> bool:
        """Damage a stream of which a neighbour has a whole copy. Return False if there is none."""
        # A disk decays long after it was written, so nothing is still unsynced.
        machine.host.volume.flush()
        damages = [_Damage(file, data) for file, data in _streams(machine).items()]
        damages = [
            damage
            for damage in damages
            if _is_whole(damage.sound) and self._has_a_copy(machine, damage)
        ]
        if not damages:
            return False
        own = [damage for damage in damages if damage.file.parent.name == machine.name]
        file, sound = damage = self._random.choice(damages + 2 * own)
        way = self._random.choice(["flip", "flip", "cut", "remove"])
        if machine in self._unrecorded:
            # The manual allows a shortened stream to go unnoticed then.
            way = "flip"
        at = self._random.randrange(len(sound))
        self._world.faults.note("damaged log", machine, way, str(file), at)
        with by_hand(self._world.kernel, machine):
            if way == "remove":
                file.unlink()
            else:
                fd = os.open(file, os.O_WRONLY)
                if way == "cut":
                    os.ftruncate(fd, at)
                else:
                    os.pwrite(fd, bytes([sound[at] ^ 1 << self._random.randrange(8)]), at)
                os.close(fd)
            sync_up_from(self._world.kernel, file)
        self._unrepaired.setdefault(machine, []).append(damage)
        return True

    def is_unrepaired(self, machine: Machine) -> bool:
        return machine in self._unrepaired

    def on_restore(self, machine: Machine) -> None:
        """Forget the damage to a machine whose home has been replaced by a backup."""
        self._unrepaired.pop(machine, None)
        self.on_death(machine, lost_power=True)

    def on_death(self, machine: Machine, lost_power: bool) -> None:
        if lost_power or machine in self._unrecorded:
            self._unrecorded[machine] = self._world.now_s

    def on_change(self, machine: Machine, change: Change) -> None:
        """Forget the damage to a stream that the node has pruned."""
        if machine in self._unrepaired and not change.new:
            pruned = Path(os.fsdecode(change.paths()[0]))
            self._unrepaired[machine] = [h for h in self._unrepaired[machine] if h.file != pruned]

    def after_power_loss(self, machine: Machine) -> None:
        """Accept the loss if the record of lengths is torn, since a cut stream then looks sound."""
        self.review(is_calm=False)
        records = (inode for path, inode in _log_files(machine) if b"/.lengths/" in path)
        if machine in self._unrepaired and any(inode.is_torn for inode in records):
            self._accept_loss(machine)

    def unfinished(self) -> str:
        for machine, damages in self._unrepaired.items():
            if damages:
                return f"{machine.name} has not mended {damages[0].file}"
        return ""

    def review(self, is_calm: bool) -> None:
        """Drop the damage that has been repaired.

        Once the faults have stopped, an operator accepts the loss of any stream that the neighbours
        have since lost or pruned.
        """
        now_s = self._world.now_s
        for machine, since_s in list(self._unrecorded.items()):
            if not machine.runtime:
                self._unrecorded[machine] = now_s
            elif now_s > since_s + _RECORDED_WITHIN_S and not machine.is_busy():
                del self._unrecorded[machine]
        for machine, damages in list(self._unrepaired.items()):
            streams = _streams(machine)
            damages[:] = [h for h in damages if not streams.get(h.file, b"").startswith(h.sound)]
            if not damages:
                del self._unrepaired[machine]
            elif is_calm and not all(self._has_a_copy(machine, damage) for damage in damages):
                self._accept_loss(machine)

    def _accept_loss(self, machine: Machine) -> None:
        self._world.tally["accepted loss"] += 1
        self._world.say(f"{machine.name}$ xfer log --accept-loss")
        with by_hand(self._world.kernel, machine):
            damage_check.accept_loss(HOME)
        del self._unrepaired[machine]
        # Its log may lack receipts for good, as a restored sink's does.
        self._world.oracle.restored_sinks.add(machine.name)
        if machine.name in self._world.layout.flows:
            self._world.faults.excuse_lost_log(machine.name)

    def _has_a_copy(self, machine: Machine, damage: _Damage) -> bool:
        wires = (pair for pair in self._world.wires.down_until_s if machine in pair)
        neighbours = {other for pair in wires for other in pair if other is not machine}
        return any(_streams(n).get(damage.file, b"").startswith(damage.sound) for n in neighbours)


def _is_whole(stream: bytes) -> bool:
    """Say whether a stream ends with a seal. Damage to a torn end would lose nothing."""
    return stream.endswith(b"\n") and b" sealed " in stream.splitlines()[-1]


def _log_files(machine: Machine) -> Iterable[tuple[bytes, Inode]]:
    log = machine.host.volume.root.entries[HOME.name.encode()].entries.get(_LOG.name.encode())
    return log.walk(bytes(_LOG) + b"/") if log else ()


def _streams(machine: Machine) -> dict[Path, bytes]:
    return {
        Path(os.fsdecode(path)): inode.stored
        for path, inode in _log_files(machine)
        if path.endswith(b".log") and b"/." not in path
    }
