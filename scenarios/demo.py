"""Run a network of `scenarios/networks/` with real processes on loopback, and trace a file.

A copy of DIRECTORY is put into the watch of the node `summit`, so your own files are never deleted.
"""

import random
import shutil
import stat
import sys
import tempfile
import tomllib
from pathlib import Path

import click

from scenarios.network import NETWORKS, Network, configurations, wait_until
from scenarios.nodes import Argument, describe


def make_night(directory: Path) -> None:
    noise = random.Random(1)
    (directory / "frames").mkdir(parents=True)
    (directory / "mosaic.fits").write_bytes(noise.randbytes(50_000_000))
    (directory / "nova.alert").write_bytes(noise.randbytes(2000))
    for number in range(200):
        (directory / "frames" / f"{number:03d}.fits").write_bytes(noise.randbytes(100_000))


def unshippable(directory: str, names: list[str]) -> list[str]:
    paths = (Path(directory, name) for name in names)
    is_carried = {p.name: p.is_symlink() or p.is_file() or p.is_dir() for p in paths}
    return [n for n in names if not is_carried[n] or n.startswith(".xfer") or n.endswith(".tmp")]


def files_in(directory: Path) -> dict[bytes, object]:
    found = describe(directory) if directory.exists() else {}
    return {name: facts for name, facts in found.items() if not stat.S_ISDIR(facts[0])}


def show(network: Network, name: str, *arguments: Argument) -> None:
    print(f"\n{name}$ xfer {' '.join(map(str, arguments))}", flush=True)
    if network.nodes[name].run(*arguments, stdout=None, stderr=None).returncode:
        sys.exit("The scenario failed.")


def play(network: Network, source: Path | None) -> None:
    night = network.root / "copy" / (source.name if source else "night1")
    if source:
        shutil.copytree(source, night, symlinks=True, ignore=unshippable)
        for directory in (
            d for d in (night, *night.rglob("*")) if d.is_dir() and not d.is_symlink()
        ):
            directory.chmod(directory.stat().st_mode | 0o700)
    else:
        make_night(night)
    expected = files_in(night)
    if not expected:
        sys.exit(f"{source} holds no file. Choose another directory.")
    settings = {name: tomllib.loads(text) for name, text in network.texts.items()}
    sinks = [name for name, each in settings.items() if "inbox" in each and "watch" not in each]
    network.start()
    print(
        f"Running {', '.join(network.nodes)}. Moving {len(expected):,} files into summit's watch."
    )
    night.rename(network.root / "summit/out" / night.name)
    if any(peer.get("disk") for peer in settings["summit"]["peers"].values()):
        (disk := network.root / "disk").mkdir()
        for name in ("summit", "archive", "summit"):
            show(network, name, "carry", disk)
    watched = [
        f"{name}/{w['dir']}" for name, each in settings.items() for w in each.get("watch", ())
    ]
    wait_until(lambda: not (any(map(network.files, watched)) or network.queued()), 3600)
    traced = f"{night.name}/{min(expected).decode(errors='surrogateescape')}"
    wait_until(lambda: "deleted" in network.nodes["summit"].run("trace", "--", traced).stdout)
    show(network, "summit", "trace", "--", traced)
    print()
    for sink in sinks:
        if files_in(network.root / sink / "in" / night.name) != expected:
            sys.exit(f"What {sink} holds differs from what was sent.")
        print(f"{sink} holds all {len(expected):,} files, identical in bytes, modes and mtimes.")
    print("The originals are gone, and every queue is empty.")


@click.command(help=__doc__)
@click.argument("scenario", type=click.Choice(sorted(path.name for path in NETWORKS.iterdir())))
@click.argument("directory", required=False, type=click.Path(exists=True, file_okay=False))
def main(scenario: str, directory: str | None) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="xfer-demo-") as scratch,
        Network(Path(scratch), configurations(scenario)) as network,
    ):
        try:
            play(network, Path(directory).resolve() if directory else None)
        except shutil.Error as error:
            sys.exit(f"Cannot copy {error.args[0][0][0]}: {error.args[0][0][2]}")


if __name__ == "__main__":
    main()
