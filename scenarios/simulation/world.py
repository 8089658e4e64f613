"""One seed's run: a period of work and faults, and then a calm period in which all must finish."""

import heapq
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable
from functools import partial

from bus import keys
from bus.link.session import Down, Transmit
from scenarios.simulation.backups import SinkBackups
from scenarios.simulation.faults import Faults
from scenarios.simulation.kernel import Host, Kernel
from scenarios.simulation.layout import INBOX, OUT, Flow, Layout
from scenarios.simulation.log_damage import LogDamage
from scenarios.simulation.machine import HOME, Machine
from scenarios.simulation.notice_provider import Provider
from scenarios.simulation.oracle import Broken, Oracle
from scenarios.simulation.reloads import Reloads
from scenarios.simulation.steering import Operator
from scenarios.simulation.unseen_producer import UnseenProducer
from scenarios.simulation.users import Consumer, Courier, Producer, Sender, by_hand
from scenarios.simulation.volume import Change, Clock, Inode, Volume
from scenarios.simulation.wires import Wires
from xfer.config.home import Home

_PATIENCE_S = 2 * 3600
_STEP_LIMIT = 60_000
_LONGEST_TICK_S = 6.0  # Well below the silence after which a link is dropped.


class World:
    """Owns the machines, users, faults and oracle of one run, and picks what happens next."""

    def __init__(
        self, kernel: Kernel, layout: Layout, faults: tuple[str, ...], races_late: bool
    ) -> None:
        """With `races_late`, users race with a node only as it changes their file."""
        self._races_late = races_late
        self.kernel, self.layout, self.random = kernel, layout, kernel.random
        self.story: list[str] = []
        self.tally: Counter[str] = Counter()
        self._devices, self._serials = itertools.count(1), itertools.count()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        hosts = {name: Host(name, next(self._devices), self.random) for name in layout.names}
        self.machines = machines = {name: Machine(host, self) for name, host in hosts.items()}
        self.oracle = oracle = Oracle(layout.flows, hosts, kernel)
        self.wires = Wires([(machines[a], machines[b]) for a, b in layout.wires], self.random)
        flows = layout.flows.items()
        self.producers = {name: self._producer_for(flow) for name, flow in flows}
        self.providers = {n: p for n, p in self.producers.items() if isinstance(p, Provider)}
        timeout_s = 600 if layout.disks else 60
        self.senders = {
            n: Sender(f, machines[n], self.kernel, oracle, timeout_s)
            for n, f in flows
            if not f.is_watched
        }
        self.consumers = {
            name: Consumer(machines[name], kernel, oracle)
            for name in layout.sinks
            if self.random.random() < 0.6
        }
        self.couriers = [
            Courier([machines[a], machines[b]], self.random, lambda: Volume(next(self._devices)))
            for a, b in layout.disks
        ]
        self.faults, self.operator = Faults(self, faults), Operator(self)
        self.sink_backups, self.reloads = SinkBackups(self), Reloads(self)
        self.log_damage = LogDamage(self)
        self.keys: dict[str, str] = {}
        self._has_unseen_writers = any(flow.unseen for _, flow in flows)
        self._races = 0  # How many more times a user may act in the middle of a node's work.
        self._dead = ""
        self._quiet_s = 0.0
        self._install()

    @property
    def now_s(self) -> float:
        return self.kernel.now_ns / 1e9

    def run(self) -> None:
        random = self.random
        self._produce()
        self._races = random.choice([0, 2, 6])
        for _ in range(random.randint(1, 12)):
            # Most faults hit a network that is at work. The others come while nodes are still down.
            if random.random() < 0.6:
                while not all(machine.runtime for machine in self.machines.values()):
                    self.step()
                self._work()
            self.faults.strike()
            for _ in range(random.randint(1, random.choice([3, 10, 25]) * len(self.machines))):
                self.step()
        self._calm_down()
        self._finish()

    def run_with_one_fault(self, fault: str, node: str, call: int) -> None:
        """Run with one fault, just before the node's nth call that changes a disk, if any."""
        self._produce()
        self.faults.at_call = call
        getattr(self.faults, fault)(self.machines[node])
        for producer in self.producers.values():
            producer.finish()
        self._finish()

    def _producer_for(self, flow: Flow) -> Producer:
        machine = self.machines[flow.origin]
        if flow.unseen:
            return UnseenProducer(flow, machine, self.kernel, self.oracle, self.later)
        kind = Provider if flow.is_atomic and flow.is_watched else Producer
        return kind(flow, machine, self.kernel, self.oracle)

    def _produce(self) -> None:
        for producer in self.producers.values():
            for _ in range(self.random.randint(1, 5)):
                producer.add()

    def _finish(self) -> None:
        self._run_until(self._unfinished)
        for consumer in self.consumers.values():
            consumer.take_all()
        if self.random.random() < 0.3:  # Nothing may be delivered again, even after a restart.
            self.random.choice(list(self.machines.values())).kill(lose_power=True)
        until_s = self.now_s + 12
        self._run_until(lambda: "time" if self.now_s < until_s else self._unfinished())
        self.oracle.check_the_end(self.faults.restored)
        self._judge()

    def step(self) -> bool:
        """Take one step. Return True if there was nothing to do but let time pass."""
        moves = self.wires.deliveries(self.now_s)
        moves += [machine.step for machine in self.machines.values() if machine.is_busy()]
        if moves and self.random.random() < 0.99:
            self.random.choice(moves)()
        else:
            self._pass_time(0.05 if moves else min(0.2 + self._quiet_s / 2, _LONGEST_TICK_S))
        self.tally["steps"] += 1
        self._judge()
        return not moves

    def later(self, seconds: float, call: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (self.now_s + seconds, next(self._serials), call))

    def say(self, text: str) -> None:
        self.story.append(f"{self.now_s:11.6f} {text}")
        told = len(self.oracle.told)
        self.oracle.on_said(text)
        if len(self.oracle.told) > told and (provider := self.providers.get(text.split()[0])):
            provider.excuse_freed()

    def on_effect(self, machine: Machine, effect: Transmit | Down) -> None:
        self.wires.on_effect(machine, effect)

    def on_call(self, machine: Machine, inode: Inode, is_change: bool) -> None:
        """Sometimes have a user touch a file just as the node does, which is the worst moment."""
        chance = 0.5 * is_change if self._races_late else 0.03
        if not self._races or self.random.random() > chance:
            return
        if history := self.oracle.originals.get(inode):
            self._races -= 1
            self.oracle.raced(inode)
            self.say(f"race for {history.path.decode()}")
            self.oracle.is_racing = True
            self.producers[machine.name].rewrite(history.path.decode())
            self.oracle.is_racing = False
        elif consumer := self.consumers.get(machine.name):
            consumer.take(inode)

    def on_change(self, machine: Machine, change: Change) -> None:
        old, new = change.paths()
        if re.match(rb"/(out|sent|in)/(?!\.xfer/)", new or old):
            self.say(f"{machine.name}: {old.decode() or '+'} > {new.decode() or '-'}")
            self._quiet_s = 0.0
            if new.startswith(INBOX.encode()):
                self.sink_backups.on_delivery(machine)
        self.oracle.on_change(machine.name, change)
        self.log_damage.on_change(machine, change)
        if provider := self.providers.get(machine.name):
            provider.on_change(change)

    def on_death(self, machine: Machine, lost_power: bool) -> None:
        self.wires.on_death(machine, lost_power)
        self.oracle.after_death(machine.name)
        self.log_damage.on_death(machine, lost_power)
        if lost_power:
            self.oracle.after_power_loss(machine.name)
            self.later(0, partial(self.log_damage.after_power_loss, machine))
            if producer := self.producers.get(machine.name):
                producer.on_power_loss()
        if machine.name in self.consumers and self.random.random() < 0.7:
            self.later(0, self.consumers[machine.name].take_all)
        if not machine.host.has_noreplace:
            self.oracle.excuse_staged(machine.name)
        self.later(self.random.choice([0, 0, 3, 20]), partial(self._revive, machine))

    def _install(self) -> None:
        for name, machine in self.machines.items():
            with by_hand(self.kernel, machine):
                self.keys[name] = keys.to_text(Home(HOME, name).key.public)
                if (
                    name in self.layout.flows
                    and self.layout.flows[name].unseen == "another machine"
                ):
                    self._mount_shared(machine.host)
                else:
                    os.mkdir(OUT)
                # Otherwise a first set would always be published by one rename.
                for flow in self.layout.flows.values():
                    if flow.is_atomic and name in flow.sinks and self.random.random() < 0.5:
                        os.makedirs(f"{INBOX}/{flow.origin}")
        for machine in self.machines.values():
            self.reloads.write_configuration(machine)
            machine.host.volume.flush()
            self.later(self.random.choice([0, 0, 0, 0, 8]), partial(self._revive, machine))

    def _mount_shared(self, host: Host) -> None:
        clock = Clock(self.random)
        clock.offset_ns += self.random.choice([-200_000, -100, 0, 100, 200_000]) * 10**9
        host.mount_shared(OUT[1:].encode(), Volume(next(self._devices), clock))

    def _revive(self, machine: Machine) -> None:
        if not machine.runtime and machine.name != self._dead:
            self.say(f"{machine.name} starts")
            machine.start()

    def _work(self) -> None:
        producer = self.random.choice(list(self.producers.values()))
        takers = [consumer.take_all for consumer in self.consumers.values()]
        self.random.choice(
            [producer.add, producer.add, producer.rewrite, producer.rewrite, *takers]
        )()

    def _calm_down(self) -> None:
        self.say("the faults stop")
        self._races = 0
        self.faults.stop()
        for producer in self.producers.values():
            producer.finish()
        leaves = [sink for sink in self.layout.sinks if not self.layout.is_on_the_way(sink)]
        # A node whose log is damaged may rightly wait for the one neighbour that has a copy.
        may_die = len(self.layout.sinks) > 1 and not self.log_damage.unfinished()
        if leaves and may_die and self.random.random() < 0.3:
            self._dead = self.random.choice(leaves)
            self.say(f"{self._dead} stays dead, and must delay no other")
            self.machines[self._dead].kill()
            for sender in self.senders.values():  # Do not wait for the send's timeout.
                sender.interrupt()
            self._run_until(partial(self.oracle.unfinished, self._dead))
            dead, self._dead = self._dead, ""
            self._revive(self.machines[dead])

    def _run_until(self, unfinished: Callable[[], str]) -> None:
        deadline_s, self._quiet_s = self.now_s + _PATIENCE_S, 0.0
        while True:
            if self.step() and not unfinished():
                return
            if self.now_s > deadline_s or self.tally["steps"] > _STEP_LIMIT:
                raise Broken(f"no end in sight: {unfinished()}")

    def _unfinished(self) -> str:
        if reason := self.oracle.unfinished() or self.log_damage.unfinished():
            return reason
        for name in self.sink_backups.due:
            return f"{name} is yet to be restored"
        for reason in filter(None, map(Provider.unfinished, self.providers.values())):
            return reason
        for name, machine in self.machines.items():
            if machine.runtime is None:
                return f"{name} is down"
            if len(machine.runtime.node.queues):
                return f"{name} still holds packets in memory"
            for shipment in machine.runtime.node.ledger_store.ledger.shipments:
                return f"{name} still has {shipment} open"
        return ""

    def _pass_time(self, seconds: float) -> None:
        self.kernel.sleep(seconds)
        self._quiet_s += seconds
        while self._timers and self._timers[0][0] <= self.now_s:
            heapq.heappop(self._timers)[2]()
        self.wires.dial(self.now_s)
        for machine in self.machines.values():
            if self.random.random() < seconds / 30:
                machine.host.volume.flush()
            machine.act(lambda runtime: runtime.node.tick())
        for name, sender in self.senders.items():
            sender.review()
            if self.random.random() < seconds / 3 and self._has_to_send(name):
                sender.go_on()
        if self._has_unseen_writers and self.random.random() < seconds / 10:
            # Otherwise a second delivery would leave no trace.
            for consumer in self.consumers.values():
                consumer.take_all()
        self.log_damage.review(self.faults.are_over)
        self.operator.go_on(self.faults.are_over)
        for courier in self.couriers:
            if self.random.random() < seconds / 3:
                courier.go_on()

    def _has_to_send(self, origin: str) -> bool:
        """Say whether to run `send` again. An interrupted one leaves shipments open to resume."""
        runtime = self.machines[origin].runtime
        has_open = runtime and not self._dead and runtime.node.ledger_store.ledger.shipments
        return bool(has_open or self.oracle.owed_by(origin, self._dead))

    def _judge(self) -> None:
        if self.oracle.verdict:
            raise self.oracle.verdict
