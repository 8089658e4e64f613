"""Inject faults. Each seed uses only some of the kinds, which finds more bugs than using all."""

import shutil
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from scenarios.simulation.backups import Backup, back_up, put_back
from scenarios.simulation.machine import HOME, Machine
from scenarios.simulation.users import by_hand
from scenarios.simulation.volume import Clock

if TYPE_CHECKING:
    from scenarios.simulation.world import World

_DAY_NS = 86400 * 10**9


KINDS = (
    *("cut", "partition", "half_open", "stall", "duplicate", "lost_disk"),
    *("kill", "power_loss", "interrupted_send", "clock_jump"),
    *("full_disk", "failed_sync", "failed_write_back", "flipped_bit"),
    *("wipe", "lost_index", "restore", "damaged_log", "restored_sink"),
    *("steering", "reload"),
)


class Faults:
    """One run's faults. Each name in KINDS is a method here."""

    def __init__(self, world: "World", only: tuple[str, ...]) -> None:
        self._world, self._random = world, world.random
        self._backups: dict[Machine, Backup] = {}
        self.at_call = 0  # If set, the next fault comes after this many calls that change a disk.
        self._latest_ns: dict[Clock, int] = {}
        self.are_over = False
        self.restored: set[str] = set()
        kinds = [*KINDS, "kill", "power_loss", "steering"]
        self._kinds = only or self._random.sample(kinds, self._random.randint(1, len(kinds)))

    def strike(self) -> None:
        machines = list(self._world.machines.values())
        busy = [machine for machine in machines if machine.is_busy()]
        getattr(self, self._random.choice(self._kinds))(self._random.choice(2 * busy + machines))

    def stop(self) -> None:
        """End the faults. Clocks stay wrong, unless a grace or delay would then last a year."""
        self.are_over = True
        for name, machine in self._world.machines.items():
            host, flow = machine.host, self._world.layout.flows.get(name)
            machine.trap, host.fails_next_sync = None, False
            if flow and flow.waits_by_the_clock:
                host.clock.offset_ns = max(host.clock.offset_ns, self._latest_ns.get(host.clock, 0))

    def cut(self, machine: Machine, seconds: float = 0) -> None:
        wires = self._world.wires
        if pairs := [pair for pair in wires.down_until_s if machine in pair]:
            pair = self._random.choice(pairs)
            self.note("partition" if seconds else "cut", *pair)
            wires.take_down(pair, self._world.now_s + seconds)

    def partition(self, machine: Machine) -> None:
        self.cut(machine, self._random.uniform(5, 60))

    def half_open(self, machine: Machine) -> None:
        for connection in self._world.wires.connections_of(machine):
            self.note("half-open link", machine)
            connection.is_silent = True
            return

    def stall(self, machine: Machine) -> None:
        """Hold up one connection, so that messages on other routes overtake its own."""
        for connection in self._world.wires.connections_of(machine):
            self.note("stalled link", machine)
            end = connection.ends_from(machine)[0]
            end.stalled_until_s = self._world.now_s + self._random.uniform(0.5, 14)
            return

    def duplicate(self, machine: Machine) -> None:
        if machine.runtime and machine.arrived:
            self.note("duplicate", machine)
            for old in self._random.choices(machine.arrived, k=5):
                machine.arrive_again(old)

    def kill(self, machine: Machine) -> None:
        self._soon("kill -9", machine, machine.kill)

    def power_loss(self, machine: Machine) -> None:
        self._soon("power loss", machine, partial(machine.kill, lose_power=True))

    def full_disk(self, machine: Machine) -> None:
        def fill() -> None:
            volume = self._random.choice(machine.host.volumes())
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
        """Flip a bit in a queued packet on any machine or carried disk, as soon as there is one."""
        hosts = [each.host for each in self._world.machines.values()]
        volumes = (volume for host in hosts for volume in (host.volume, *host.mounts.values()))
        files = (pair for volume in volumes for pair in volume.root.walk())
        if jars := [inode for path, inode in files if path.endswith(b".jar") and inode.data]:
            self.note("flipped bit")
            jar = self._random.choice(jars)
            data = bytearray(jar.data)
            data[self._random.randrange(len(data))] ^= 1 << self._random.randrange(8)
            jar.data = jar.stored = bytes(data)
        elif tries:
            self._later(0.1, partial(self.flipped_bit, machine, tries - 1))

    def wipe(self, _: Machine) -> None:
        if relays := self._world.layout.relays:
            machine = self._world.machines[self._random.choice(relays)]
            key = HOME / "secret.key"
            self.note("wiped relay", machine)
            put_back(self._world, machine, HOME, {key: back_up(machine, HOME)[key]})

    def lost_index(self, machine: Machine) -> None:
        self.note("lost index", machine)
        machine.kill()
        with by_hand(self._world.kernel, machine):
            shutil.rmtree(HOME / "index", ignore_errors=True)

    def restore(self, _: Machine) -> None:
        """Back up an origin's home. It is restored a little later, or by the next such fault."""
        machine = self._world.machines[self._random.choice(list(self._world.layout.flows))]

        def restore() -> None:
            if backup := self._backups.pop(machine, None):
                self.note("restored origin", machine)
                put_back(self._world, machine, HOME, backup)
                self.excuse_lost_log(machine.name)

        if machine in self._backups:
            restore()
        elif not self._world.log_damage.is_unrepaired(machine):
            self._backups[machine] = back_up(machine, HOME)
            self._later(self._random.choice([0.1, 1, 10]), restore)

    def excuse_lost_log(self, origin: str) -> None:
        """Relax the oracle's checks for an origin that has lost part of its log for good."""
        oracle = self._world.oracle
        self.restored.add(origin)
        oracle.paused.discard(origin)
        oracle.forget_restores(origin)
        oracle.excuse_repeats(origin)
        oracle.excuse_private_names(origin)
        if provider := self._world.providers.get(origin):
            provider.excuse_all()

    def damaged_log(self, machine: Machine) -> None:
        """Damage a log, and sometimes delete the indexes, which must then be rebuilt from it."""
        if self._random.random() < 0.5:
            machine = self._world.machines[self._random.choice(list(self._world.layout.flows))]
        if self._world.log_damage.inflict(machine) and self._random.random() < 0.5:
            self.lost_index(machine)

    def restored_sink(self, _: Machine) -> None:
        world = self._world
        world.sink_backups.make(world.machines[self._random.choice(world.layout.sinks)])
        self._random.choice(list(world.producers.values())).add()  # The backup lacks this file.

    def reload(self, machine: Machine) -> None:
        if self._random.random() < 0.7:
            machine = self._world.machines[self._random.choice(list(self._world.layout.flows))]
        if machine.runtime:
            self._world.reloads.try_one(machine)

    def clock_jump(self, machine: Machine) -> None:
        days = self._random.choice([-365, -1, -0.001, 0.001, 1, 365])
        shared, clock = machine.host.shared, machine.host.clock
        if shared and shared.server_clock and self._random.random() < 0.6:
            self.note("clock jump at the file server", machine, days)
            clock = shared.server_clock
        else:
            self.note("clock jump", machine, days)
        self._latest_ns[clock] = max(clock.offset_ns, self._latest_ns.get(clock, 0))
        clock.offset_ns += int(days * _DAY_NS)

    def lost_disk(self, _: Machine) -> None:
        for courier in self._world.couriers:
            self.note("lost disk")
            courier.lose_the_disk()

    def interrupted_send(self, machine: Machine) -> None:
        if sender := self._world.senders.get(machine.name):
            self.note("interrupted send", machine)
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
        """Inject a fault now, or just before one of the node's next calls that change a disk."""

        def spring() -> None:
            self.note(kind, machine)
            fault()

        calls = self._random.randint(0, within or self._random.choice([0, 10, 40, 100]))
        calls, self.at_call = self.at_call or calls, 0
        if calls:
            machine.trap = (machine.changes + calls, spring)
        else:
            spring()

    def note(self, kind: str, *about: Machine | float | str) -> None:
        self._world.tally[kind] += 1
        names = (item.name if isinstance(item, Machine) else str(item) for item in about)
        self._world.say(f"FAULT {kind} {' '.join(names)}")
