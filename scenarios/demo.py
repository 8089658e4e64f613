"""`make demo`: send a directory from one node to another on loopback, and trace a file of it."""

import random
import shlex
import sys
import tempfile
from pathlib import Path

from scenarios.nodes import Argument, Node, Receiver, describe


def make_night(directory: Path) -> Path:
    noise = random.Random(1)
    (directory / "frames").mkdir(parents=True)
    (directory / "mosaic.fits").write_bytes(noise.randbytes(50_000_000))
    for number in range(200):
        (directory / "frames" / f"{number:03d}.fits").write_bytes(noise.randbytes(100_000))
    return directory


def show(node: Node, *arguments: Argument) -> None:
    print(f"\n{node.home.name}$ xfer {shlex.join(map(str, arguments))}", flush=True)
    if node.run(*arguments, stdout=None, stderr=None).returncode:
        sys.exit("The demo failed.")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="xfer-demo-") as scratch:
        work = Path(scratch)
        chosen = Path(sys.argv[1]).expanduser().resolve() if sys.argv[1:] else None
        source = chosen or make_night(work / "night1")
        if not source.is_dir():
            sys.exit(f"{source} is not a directory. Give one with DIR=.")
        summit, archive = Node(work / "summit", "summit"), Node(work / "archive", "archive")
        with Receiver(archive, work / "inbox") as receiver:
            print(f"archive$ xfer recv {receiver.inbox}\n{receiver.invitation}")
            show(summit, "send", source, "--to", receiver.invitation)
        original, copy = describe(source), describe(receiver.inbox / source.name)
        files = [source / name.decode(errors="surrogateescape") for name in sorted(copy)]
        show(summit, "trace", next((file for file in files if file.is_file()), source))
        different = sum(original.get(name) != facts for name, facts in copy.items())
        print(f"\nCompared {len(copy):,} files and directories: {different} differ.")
        sys.exit(1 if different else 0)


if __name__ == "__main__":
    main()
