"""An operator who pauses, cancels, reorders and retires at random, and later undoes it all."""

from typing import TYPE_CHECKING

from scenarios.simulation.layout import OUT
from scenarios.simulation.machine import Machine
from scenarios.simulation.users import Errand
from xfer.runtime.control.requests import SteerRequest, Verb

if TYPE_CHECKING:
    from scenarios.simulation.world import World


class Operator:
    """Runs the steering commands, one at a time on each machine."""

    def __init__(self, world: "World") -> None:
        self._world, self._random, self._oracle = world, world.random, world.oracle
        self._errands: dict[Machine, Errand] = {}

    def steer(self, machine: Machine) -> None:
        world, random = self._world, self._random
        if random.random() < 0.7:
            machine = world.machines[random.choice(list(world.layout.flows))]
        if not (machine.runtime and machine.runtime.node.routes.peers and self._is_free(machine)):
            return
        flow = world.layout.flows.get(machine.name)
        peers = sorted(machine.runtime.node.routes.peers)
        choices: list[tuple[Verb, str]] = [("pause", peer) for peer in peers[:2]]
        sinks = [peer for peer in peers if peer in (flow or world.layout).sinks]
        # A notice that is completed without a sink reaches that sink only by an audit, and the
        # simulation runs none.
        if sinks and not (flow and flow.is_atomic and flow.is_watched):
            choices += [("retire", self._oracle.retired.get(machine.name, random.choice(sinks)))]
        if flow:
            own = [history.path.decode() for history in self._oracle.histories_of(flow.origin)]
            path = f"{OUT}/{random.choice(own)}" if flow.is_watched else OUT
            choices += [("cancel", path), ("cancel", OUT), ("priority", path), ("retry", path)]
            choices += [("pause", OUT)] if flow.is_watched else []
        verb, target = random.choice(choices)
        if flow and verb == "retire":
            self._oracle.retire(flow.origin, target)
        self._say(machine, verb, target.encode())
        world.later(random.choice([0.1, 1, 10, 60]), lambda: self._undo(machine))

    def go_on(self, is_calm: bool) -> None:
        """Tell the oracle which decisions are in force, and undo them once the faults stop.

        This reads only what `xfer status` would show.
        """
        for machine in self._errands:
            if not (machine.runtime and self._is_free(machine)):
                continue
            ledger = machine.runtime.node.ledger_store.ledger
            is_deleting = any(known.deleting for known in ledger.shipments.values())
            if machine.runtime.node.bus.is_synced() and not is_deleting:
                if ledger.decisions.paused_watches:
                    self._oracle.paused.add(machine.name)
                if is_calm and not ledger.decisions.retired:
                    self._oracle.retired.pop(machine.name, None)
            if is_calm:
                self._undo(machine)

    def _undo(self, machine: Machine) -> None:
        if not (machine.runtime and self._is_free(machine)):
            return
        decisions = machine.runtime.node.ledger_store.ledger.decisions
        peers = [name.encode() for name in (*decisions.paused_peers, *decisions.retired)]
        if held := [*peers, *decisions.paused_watches]:
            self._oracle.paused.discard(machine.name)
            self._say(machine, "resume", *held)
        elif decisions.marks.cancelled:
            self._say(machine, "retry", *decisions.marks.cancelled)

    def _is_free(self, machine: Machine) -> bool:
        return machine not in self._errands or self._errands[machine].is_over()

    def _say(self, machine: Machine, verb: Verb, *targets: bytes) -> None:
        self._world.tally[verb] += 1
        self._world.say(f"{machine.name}$ xfer {verb} {b' '.join(targets).decode()}")
        request = SteerRequest(verb, targets, self._random.randint(0, 9))
        self._errands[machine] = Errand(machine, request)
