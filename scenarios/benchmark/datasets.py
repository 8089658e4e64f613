"""Generate the data to send. A shape's names, sizes and bytes follow from its name and `--size`."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

from scenarios.benchmark.common import MIB

# Returns the sizes of a shape's files. The factor scales their number, or the size of a lone file.
Sizes = Callable[[Random, float], list[int]]


def _one(size: int) -> Sizes:
    return lambda _, factor: [max(1, int(size * factor))]


def _many(count: int, draw: Callable[[Random], float]) -> Sizes:
    return lambda random, factor: [int(draw(random)) for _ in range(max(1, int(count * factor)))]


def _small(random: Random) -> float:
    return min(random.lognormvariate(7.5, 1.2), 100_000)


SHAPES: dict[str, Sizes | None] = {
    "one byte": _one(1),
    "one file of 500 MB": _one(500_000_003),
    "one file of 1.1 GB": _one(1_100_000_009),
    "one file of 10 GiB": _one(10 * 1024 * MIB),
    "220 files of 1 to 9 MiB": _many(220, lambda random: random.uniform(MIB, 9 * MIB)),
    "5,000 small files": _many(5000, _small),
    "25,000 small files": _many(25_000, _small),
    "100,000 tiny files": _many(100_000, lambda random: random.uniform(0, 500)),
    "1,500 files of 0 to 64 MiB": _many(1500, lambda random: 2 ** random.triangular(-1, 26, 11)),
    "Python's standard library": None,
}


def make(shape: str, root: Path, factor: float) -> None:
    random = Random(shape)
    if (sizes := SHAPES[shape]) is None:

        def left_out(directory: str, names: list[str]) -> list[str]:
            files = [name for name in sorted(names) if Path(directory, name).is_file()]
            return ["site-packages", *(name for name in files if random.random() > factor)]

        shutil.copytree(Path(os.__file__).parent, root, ignore=left_out)
        return
    # Reuse one block of noise, since the generator is slow and no tool here compresses.
    noise = memoryview(random.randbytes(MIB + 7) * 2)
    for size, file in zip(sizes(random, factor), _uneven_tree(random, root), strict=False):
        with file.open("wb") as opened:
            for start in range(0, size, MIB):
                opened.write(noise[random.randrange(MIB) :][: min(MIB, size - start)])


def _uneven_tree(random: Random, root: Path) -> Iterator[Path]:
    """Yield new paths. Most directories get a few files, and a few get thousands."""
    directories = [root]
    while True:
        directories[-1].mkdir(parents=True)
        for _ in range(min(int(5 * random.paretovariate(1)), 4000)):
            yield directories[-1] / f"{random.randbytes(random.randint(6, 14)).hex()}.dat"
        directories.append(random.choice(directories) / random.randbytes(5).hex())
