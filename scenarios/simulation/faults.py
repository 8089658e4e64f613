"""All that goes wrong. Each seed has only some of the kinds, which finds more than a blend does."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from scenarios.simulation.machine import HOME, Machine
from scenarios.simulation.people import by_hand

if TYPE_CHECKING:
    from scenarios.simulation.world import World

_DAY_NS = 86400 * 10**9


KINDS = (
    *("cut", "partition", "half_open", "stall", "duplicate", "lost_disk"),
    *("kill", "power_loss", "interrupted_send", "clock_jump"),
    *("full_disk", "failed_sync", "failed_write_back", "flipped_bit"),
    *("wipe", "lost_index", "restore"),
    "steering",
)


class Faults:
    def __init__(self, world: "World", only: tuple[str, ...]) -> None:
        self._world, self._random = world, world.random
        self._backups: dict[Machine, dict[bytes, bytes]] = {}
        self.at_call = 0  # If set, when the next fault comes.
        self._latest_ns: dict[Machine, int] = {}
        self.are_over = False
        self.restored: set[str] = set()
        kinds = [*KINDS, "kill", "power_loss", "steering"]
        self._kinds = only or self._random.sample(kinds, self._random.randint(1, len(kinds)))

    def strike(self) -> None:
        machines = list(self._world.machines.values())
        busy = [machine for machine in machines if machine.is_busy()]
        getattr(self, self._random.choice(self._kinds))(self._random.choice(2 * busy + machines))

    def stop(self) -> None:
        """Clocks stay wrong, unless a grace or a delay would then last a year."""
        self.are_over = True
        for name, machine in self._world.machines.items():
            host, flow = machine.host, self._world.layout.flows.get(name)
            machine.trap, host.fails_next_sync = None, False
            if flow and flow.waits_by_the_clock:
                host.clock_offset_ns = max(host.clock_offset_ns, self._latest_ns.get(machine, 0))

    def cut(self, machine: Machine, seconds: float = 0) -> None:
        wires = self._world.wires
        if pairs := [pair for pair in wires.down_until_s if machine in pair]:
            pair = self._random.choice(pairs)
            self._note("partition" if seconds else "cut", *pair)
            wires.take_down(pair, self._world.now_s + seconds)

    def partition(self, machine: Machine) -> None:
        self.cut(machine, self._random.uniform(5, 60))

    def half_open(self, machine: Machine) -> None:
        for connection in self._world.wires.connections_of(machine):
            self._note("half-open link", machine)
            connection.is_silent = True
            return

    def stall(self, machine: Machine) -> None:
        """What took this route is overtaken by what takes another."""
        for connection in self._world.wires.connections_of(machine):
            self._note("stalled link", machine)
            end = connection.ends_from(machine)[0]
            end.stalled_until_s = self._world.now_s + self._random.uniform(0.5, 14)
            return

    def duplicate(self, machine: Machine) -> None:
        if machine.station and machine.arrived:
            self._note("duplicate", machine)
            for old in self._random.choices(machine.arrived, k=5):
                machine.arrive_again(old)

    def kill(self, machine: Machine) -> None:
        self._soon("kill -9", machine, machine.kill)

    def power_loss(self, machine: Machine) -> None:
        self._soon("power loss", machine, partial(machine.kill, lose_power=True))

    def full_disk(self, machine: Machine) -> None:
        def fill() -> None:
            volume = self._random.choice([machine.host.volume, *machine.host.mounts.values()])
            volume.free_bytes = self._random.choice([0, 0, 100, 5000, 30_000])
            volume.hides_fullness = self._random.random() < 0.7
            self._world.later(self._random.uniform(0.5, 30), volume.make_room)

        self._soon("full disk", machine, fill)

    def failed_sync(self, machine: Machine) -> None:
        def fail() -> None:
            machine.host.fails_next_sync = True
            self._maybe_die_before_noticing(machine)

        self._soon("failed sync", machine, fail)

    def failed_write_back(self, machine: Machine) -> None:
        def fail() -> None:
            if dirty := [inode for inode in machine.host.volume.dirty if inode.dirty]:
                self._random.choice(dirty).write_back(fails=True)
                self._maybe_die_before_noticing(machine)

        self._soon("failed write-back", machine, fail)

    def flipped_bit(self, machine: Machine, tries: int = 30) -> None:
        """In a packet that waits, on any machine or disk, as soon as there is one."""
        hosts = [each.host for each in self._world.machines.values()]
        volumes = (volume for host in hosts for volume in (host.volume, *host.mounts.values()))
        files = (pair for volume in volumes for pair in volume.root.walk())
        if jars := [inode for path, inode in files if path.endswith(b".jar") and inode.data]:
            self._note("flipped bit")
            jar = self._random.choice(jars)
            data = bytearray(jar.data)
            data[self._random.randrange(len(data))] ^= 1 << self._random.randrange(8)
            jar.data = jar.stored = bytes(data)
        elif tries:
            self._later(0.1, partial(self.flipped_bit, machine, tries - 1))

    def wipe(self, _: Machine) -> None:
        if relays := self._world.layout.relays:
            machine = self._world.machines[self._random.choice(relays)]
            kept = (b"secret.key", b"xfer.toml")
            self._note("wiped relay", machine)
            self._replace_home(machine, {p: d for p, d in _home(machine).items() if p in kept})

    def lost_index(self, machine: Machine) -> None:
        self._note("lost index", machine)
        machine.kill()
        with by_hand(self._world.kernel, machine):
            shutil.rmtree(HOME / "index", ignore_errors=True)

    def restore(self, _: Machine) -> None:
        """The backup is made now, and is put back by the next such fault or a little later."""
        machine = self._world.machines[self._random.choice(list(self._world.layout.flows))]

        def put_back() -> None:
            if backup := self._backups.pop(machine, None):
                self._note("restored origin", machine)
                self.restored.add(machine.name)
                self._world.oracle.paused.discard(machine.name)
                self._world.oracle.excuse_repeats(machine.name)
                self._replace_home(machine, backup)
                if provider := self._world.providers.get(machine.name):
                    provider.excuse_all()
                self._world.oracle.excuse_private_names(machine.name)

        if machine in self._backups:
            put_back()
        else:
            self._backups[machine] = _home(machine)
            self._later(self._random.choice([0.1, 1, 10]), put_back)

    def clock_jump(self, machine: Machine) -> None:
        days = self._random.choice([-365, -1, -0.001, 0.001, 1, 365])
        self._note("clock jump", machine, days)
        self._latest_ns[machine] = max(
            machine.host.clock_offset_ns, self._latest_ns.get(machine, 0)
        )
        machine.host.clock_offset_ns += int(days * _DAY_NS)

    def lost_disk(self, _: Machine) -> None:
        for courier in self._world.couriers:
            self._note("lost disk")
            courier.lose_the_disk()

    def interrupted_send(self, machine: Machine) -> None:
        if sender := self._world.senders.get(machine.name):
            self._note("interrupted send", machine)
            sender.interrupt()

    def steering(self, machine: Machine) -> None:
        self._world.operator.steer(machine)

    def _later(self, seconds: float, fault: Callable[[], None]) -> None:
        self._world.later(seconds, lambda: None if self.are_over else fault())

    def _maybe_die_before_noticing(self, machine: Machine) -> None:
        if self._random.random() < 0.3:
            self._soon("kill -9", machine, machine.kill, within=4)

    def _soon(
        self, kind: str, machine: Machine, fault: Callable[[], None], within: int = 0
    ) -> None:
        """Now, or in the middle of its work, just before some call that changes a disk."""

        def spring() -> None:
            self._note(kind, machine)
            fault()

        calls = self._random.randint(0, within or self._random.choice([0, 10, 40, 100]))
        calls, self.at_call = self.at_call or calls, 0
        if calls:
            machine.trap = (machine.changes + calls, spring)
        else:
            spring()

    def _replace_home(self, machine: Machine, files: dict[bytes, bytes]) -> None:
        machine.kill()
        with by_hand(self._world.kernel, machine):
            shutil.rmtree(HOME)
            for path, data in files.items():
                file = HOME / os.fsdecode(path)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
                file.chmod(0o600)
        machine.host.volume.flush()

    def _note(self, kind: str, *about: Machine | float) -> None:
        self._world.tally[kind] += 1
        names = (item.name if isinstance(item, Machine) else str(item) for item in about)
        self._world.say(f"FAULT {kind} {' '.join(names)}")


def _home(machine: Machine) -> dict[bytes, bytes]:
    files = machine.host.volume.root.entries[HOME.name.encode()].walk()
    return {path: inode.data for path, inode in files if not inode.is_directory}
