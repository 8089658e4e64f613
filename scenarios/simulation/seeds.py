"""Run one seed, with xfer's sizes scaled down so that a few small files reach every limit."""

import gc
import itertools
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib import import_module
from pkgutil import walk_packages
from random import Random

from msgspec import Struct, structs

import xfer
from bus import broadcast, keys, release_rules
from scenarios.simulation import machine, set_reporting
from scenarios.simulation.bugs import BUGS
from scenarios.simulation.kernel import Kernel
from scenarios.simulation.layout import Layout
from scenarios.simulation.oracle import Broken
from scenarios.simulation.standins import Patch, patched, patches_for
from scenarios.simulation.users import PIECE_BYTES
from scenarios.simulation.world import World
from xfer.fs import durable
from xfer.ledger import ledger_store
from xfer.origin.inputs.watch import scanner, watcher
from xfer.origin.ship import pack_scheduler, packing, shipment_table
from xfer.runtime import apply_config
from xfer.sink import sink
from xfer.sink.stores.directory import compare, large_file_staging

# Cached, because every node checks the same signatures.
_verify = lru_cache(maxsize=4096)(keys.verify)


class Setup(Struct, frozen=True):
    """The parameters of one run."""

    seed: int
    nodes: int = 0  # By default, the seed chooses the number of nodes and the faults.
    faults: tuple[str, ...] = ()
    bug: str = ""
    # A node, and the number of one of its calls. The run's only fault comes there.
    point: tuple[int, int] | None = None
    keeps_files: bool = False
    atomic: bool = False  # Make every flow atomic, rather than one in four.
    unseen: bool = False  # Hide the writers of every flow, rather than two in seven.


class Outcome(Struct):
    """The result of one run. `story` is its log."""

    setup: Setup
    failure: str  # Empty if every promise was kept.
    story: list[str]
    tally: Counter[str]
    files: dict[str, bytes] = {}


def run(setup: Setup) -> Outcome:
    _load_everything()
    # A kill may come between a coroutine's spawn and its first step. A real process says nothing.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    kernel, failure = Kernel(random := Random(setup.seed)), None
    bug = [BUGS[setup.bug].patch()] if setup.bug else []
    gc.disable()  # The collector closes descriptors, at moments that would depend on earlier seeds.
    with patched([*patches_for(kernel), *_scaled_down(random), *bug]):
        layout = Layout(random, setup.nodes)
        for number, flow in enumerate(layout.flows.values()):
            # Variety would only slow the search for a deliberate bug.
            variety = 0 if setup.bug else setup.seed + number
            flow.is_atomic = setup.atomic or variety % 4 == 3
            # A notice says that its files are closed.
            has_notices = flow.is_atomic and flow.is_watched
            if (setup.unseen or variety % 7 >= 5) and not has_notices:
                flow.unseen = "another user" if (setup.seed + number) % 2 else "another machine"
            if variety % 5 == 4:
                layout.make_own_sink(flow)
        world = World(kernel, layout, setup.faults, bool(bug) and BUGS[setup.bug].races_late)
        try:
            with patched(set_reporting.patches_for(world.oracle)):
                _play(world, setup)
        except Exception as error:
            failure = error
        for each in world.machines.values():
            kernel.kill(each.process)
    gc.enable()
    outcome = Outcome(setup, str(failure or ""), world.story, world.tally)
    if failure and not isinstance(failure, Broken):
        outcome.failure = "".join(traceback.format_exception(failure)).strip()
    freed = sum(len(history.freed) for history in world.oracle.histories.values())
    world.tally.update(nodes=len(world.machines), seconds=int(world.now_s), freed=freed)
    world.tally.update(sets=world.oracle.sets_shown)
    if setup.keeps_files:
        for name, each in world.machines.items():
            files = each.host.volume.root.walk(f"{name}/".encode())
            outcome.files |= {path.decode(): i.data for path, i in files if not i.is_directory}
    return outcome


def run_at_every_point(setup: Setup, stride: int = 1) -> Iterator[Outcome]:
    """Run once for each fault, each node, and each call of that node that changes a disk."""
    for fault, node in itertools.product(setup.faults, reversed(range(setup.nodes))):
        for call in itertools.count(1, stride):
            outcome = run(structs.replace(setup, faults=(fault,), point=(node, call)))
            if not any(" FAULT " in line for line in outcome.story):
                break
            yield outcome


def _play(world: World, setup: Setup) -> None:
    if setup.point:
        node, call = setup.point
        world.run_with_one_fault(setup.faults[0], world.layout.names[node], call)
    else:
        world.run()


def _scaled_down(random: Random) -> list[Patch]:
    def sometimes(module: object, name: str, small: int) -> list[Patch]:
        return [(module, name, small)] if random.random() < 0.4 else []

    return [
        (apply_config, "EventLoop", machine.Loop),
        (keys, "verify", _verify),
        (durable.SyncBarrier, "_all_held", weakref.WeakSet()),
        (packing, "PAYLOAD_BYTES", PIECE_BYTES),
        (large_file_staging, "_LEAST_PIECE_BYTES", PIECE_BYTES),
        (compare, "PAYLOAD_BYTES", PIECE_BYTES),
        *sometimes(pack_scheduler, "_AHEAD_BYTES", 3 << 20),
        *sometimes(shipment_table, "FILES_IN_MEMORY", 2),
        *(in_hand := sometimes(scanner, "MOST_IN_MEMORY", 2)),
        *([(watcher, "MOST_IN_MEMORY", 2)] if in_hand else []),
        *sometimes(sink, "_MOST_COLLECTORS_PER_ORIGIN", 3),
        *sometimes(durable, "_FEW", 1),
        *sometimes(broadcast, "STREAM_BYTES", 3000),
        *sometimes(ledger_store, "_CHECKPOINT_EVERY_BYTES", 2000),
    ]


@cache
def _load_everything() -> None:
    """Import everything first, since a late import would look for its files on a simulated disk."""
    for module in walk_packages(xfer.__path__, "xfer."):
        import_module(module.name)
    release_rules.parse("a")
    "".encode("utf-8-sig")
