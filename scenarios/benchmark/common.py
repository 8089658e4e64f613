"""What the benchmarks share: test data, a fair start, checks of the copies, and result rows."""

import mmap
import os
import shutil
import stat
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

from scenarios.nodes import describe

MIB = 1 << 20
_DELETER_THREADS = 64
HEADING = "| Case | Tool | Measured | CPU s | Peak MiB | Target |\n|---|---|---|---|---|---|"


class Row(NamedTuple):
    case: str
    tool: str
    figure: str
    processor_s: str = ""
    peak_mib: str = ""
    target: str = ""
    is_met: bool = True

    def __str__(self) -> str:
        verdict = self.target and f"{self.target}: {'met' if self.is_met else '**missed**'}"
        return f"| {' | '.join([*self[:5], verdict])} |"


def find_program(name: str) -> str | None:
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")


def write_random(file: Path, size: int) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as opened:
        for start in range(0, size, 16 * MIB):
            opened.write(os.urandom(min(16 * MIB, size - start)))
    return file


def write_many(root: Path, numbers: range, per_directory: int = 1000) -> Path:
    """Write files of 100 bytes, with names in random order, as in a directory that has grown."""
    for number in numbers:
        if number == numbers.start or number % per_directory == 0:
            (directory := root / f"{number // per_directory:04d}").mkdir(
                parents=True, exist_ok=True
            )
        content = os.urandom(100)
        fd = os.open(f"{directory}/{content[:4].hex()}-{number}", os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(fd, content)
        os.close(fd)
    return root


def start_clean(warm_mib: int = 2560) -> None:
    """Flush dirty pages and touch free memory, so that every run starts from the same state."""
    os.sync()
    with mmap.mmap(-1, warm_mib * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        pass


def delete_large(*roots: Path) -> None:
    """Delete the large files only, since ext4 is slow to create files just after many deletions."""
    for root in roots:
        for file in root.rglob("*"):
            if file.lstat().st_size > MIB and file.is_file():
                file.unlink()


@contextmanager
def scratch_in(work: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="xfer-bench-", dir=work) as name:
        try:
            yield Path(name).resolve()
        finally:
            _empty(name)


def _empty(root: str) -> None:
    """Empty a tree with many threads, since with `discard` each deletion waits for the disk."""

    def delete(entries: list[os.DirEntry[str]]) -> None:
        for entry in entries:
            with suppress(OSError):  # `TemporaryDirectory` removes whatever is left.
                (os.rmdir if entry.is_dir(follow_symlinks=False) else os.unlink)(entry)

    def empty(directories: list[str]) -> None:
        entries = [entry for directory in directories for entry in os.scandir(directory)]
        if inner := [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]:
            empty(inner)
        list(pool.map(delete, (entries[n::_DELETER_THREADS] for n in range(_DELETER_THREADS))))

    with ThreadPoolExecutor(_DELETER_THREADS) as pool, suppress(OSError):
        empty([root])


def check(is_same: bool, what: str) -> None:
    if not is_same:
        sys.exit(f"Wrong result: {what} differs from its source.")


def check_copies(source: Path, *copies: Path) -> None:
    """Check that the copies equal the source, reading the trees on two cores."""
    with ProcessPoolExecutor(2) as pool:
        expected, *found = pool.map(digest_of_tree, (source, *copies))
    for copy, digest in zip(copies, found, strict=True):
        check(digest == expected, str(copy))


def check_watched(source: Path, copy: Path) -> None:
    """Check a copy made by a watch, which ships files but not their directories' metadata."""
    expected, found = (
        {name: facts for name, facts in describe(root).items() if not stat.S_ISDIR(facts[0])}
        for root in (source, copy)
    )
    check(found == expected, str(copy))


def digest_of_tree(root: Path) -> int:
    return sum(xxh3_128_intdigest(repr(item).encode()) for item in describe(root).items())


def peak_mib(process: "subprocess.Popen[str]") -> float:
    return peak_mib_of(process.pid)


def peak_mib_of(pid: int) -> float:
    """Read a live process's peak memory. getrusage would count what it inherited from us."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024 if "VmHWM:" in status else 0


def peak_mib_until_exit(process: "subprocess.Popen[str]") -> float:
    peak = 0.0
    while process.poll() is None:
        peak = max(peak, peak_mib(process))
        time.sleep(0.01)
    return peak


def stat_of(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat that follow the program's name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def processor_s(process: "subprocess.Popen[str]") -> tuple[float, float]:
    """Return the process's user and system time."""
    fields = stat_of(process.pid)
    ticks_per_s = os.sysconf("SC_CLK_TCK")
    return int(fields[11]) / ticks_per_s, int(fields[12]) / ticks_per_s


def spread(values: Sequence[float], digits: int = 2) -> str:
    middle = statistics.median(values)
    return f"{middle:.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def figure_row(title: str, figure: str, target: str, is_met: bool) -> bool:
    print(f"| {title} | {figure} | {target} |", flush=True)
    return is_met
