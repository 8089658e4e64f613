"""Run five real nodes under steady load, with kill -9, partitions, wiped relays and full disks.

Then the faults stop, and every byte at the sinks is compared with what was written. The seed fixes
the random choices but not the timing, so a run does not replay exactly.
"""

import secrets
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from random import Random

import click

from scenarios import disks
from scenarios.network import Network
from scenarios.soak import layout
from scenarios.soak.faults import Faults
from scenarios.soak.hosts import Loopback, Namespaces, isolate
from scenarios.soak.load import Load
from scenarios.soak.oracle import Oracle
from scenarios.soak.scheduler import Activity, take_turns

_QUIET_S = 3.0
_DRAIN_LIMIT_S = 120.0
_MOST_SHOWN = 40


def soak(
    network: Network, hosts: Namespaces | Loopback, small_disks: list[Path], kills: int, seed: int
) -> list[str]:
    """Run the soak, print its counts, and return the failures that were found."""
    counts: Counter[str] = Counter()
    oracle = Oracle(network)
    load = Load(network, oracle, Random(f"load {seed}"), counts)
    faults = Faults(network, Random(f"faults {seed}"), counts)
    network.start()
    began = time.monotonic()
    activities = [load.produce(), load.consume(), faults.partition(hosts), *faults.killers(kills)]
    take_turns([*activities, *map(faults.fill, small_disks)], 60 + 3 * kills)
    ceased = time.monotonic()
    faults.revive()
    take_turns([load.consume(), await_quiet(oracle)], _DRAIN_LIMIT_S)
    counts["seconds of faults"] = round(ceased - began)
    counts["seconds until quiet"] = round(time.monotonic() - ceased)
    unclean = [f"did not stop cleanly: {node}" for node in layout.NODES if network.stop(node)]
    for name, count in sorted((counts | Counter(hosts.counts())).items()):
        print(f"{count:>15,}  {name}")
    late = [f"out of time after {counts['kills']} kills"] if counts["kills"] < kills else []
    return [*late, *faults.deaths, *unclean, *oracle.faults()]


def await_quiet(oracle: Oracle) -> Activity:
    busy_at = time.monotonic()
    while time.monotonic() < busy_at + _QUIET_S:
        yield 0.5
        if oracle.leftovers():
            busy_at = time.monotonic()


def mount_disks(root: Path, stack: ExitStack) -> list[Path]:
    """Mount the disks, and return the small ones.

    The root gets a disk too, so that its files vanish with the namespace even if this is killed.
    """
    if not (kind := disks.mount(root, 32 << 30)):
        return []
    stack.callback(disks.unmount, root)
    print(f"Disks: {kind}.")
    return [root / name for name, n in layout.SMALL_DISKS.items() if disks.mount(root / name, n)]


def keep_evidence(root: Path) -> Path:
    kept = Path(tempfile.mkdtemp(prefix="xfer-soak-failed-"))
    for node in layout.NODES:
        shutil.copy(root / f"{node}.stderr", kept)
        if (root / node / "log").exists():
            shutil.copytree(root / node / "log", kept / node)
    return kept


@click.command(help=__doc__)
@click.option("--kills", default=500, type=click.IntRange(1), show_default=True)
@click.option("--seed", type=int)
@click.option("--plain", is_flag=True, help="Use no namespaces and no mounts.")
def main(kills: int, seed: int | None, plain: bool) -> None:
    is_isolated = not plain and isolate()
    seed = secrets.randbelow(1_000_000) if seed is None else seed
    print(f"Seed {seed}.")
    if is_isolated:
        print("Network: a namespace for each node.")
    else:
        print("Network: loopback. Namespaces need root, iproute2, nftables and util-linux.")
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="xfer-soak-")))
        small_disks = mount_disks(root, stack) if is_isolated else []
        if not small_disks:
            print("Disks: plain directories, which never fill.")
        sys.stdout.flush()
        network = stack.enter_context(Network(root, layout.configurations()))
        hosts = Namespaces(network) if is_isolated else Loopback(network)
        if found := soak(network, hosts, small_disks, kills, seed):
            print(*found[:_MOST_SHOWN], sep="\n")
            sys.exit(f"{len(found)} faults. The nodes' logs are in {keep_evidence(root)}.")
    print("Nothing was lost, doubled or left behind.")


if __name__ == "__main__":
    main()
