"""The soak's users: a producer at the origin, and a consumer at one sink."""

import os
from collections import Counter
from contextlib import suppress
from random import Random

from scenarios.network import Network
from scenarios.soak.layout import CONSUMED, WATCHED, inbox_of
from scenarios.soak.oracle import Oracle
from scenarios.soak.scheduler import Activity

_MIB = 1 << 20
_BACKLOG_BYTES = 200 * _MIB  # Past this, the producer writes only small files.
# How many of the latest files may be rewritten. Some are still there, and some just deleted.
_RECENT = 60


class Load:
    def __init__(
        self, network: Network, oracle: Oracle, random: Random, counts: Counter[str]
    ) -> None:
        self._network, self._oracle, self._random, self._counts = network, oracle, random, counts
        self._out = network.root / WATCHED
        self._sizes: dict[str, int] = {}
        self._large: list[str] = []

    def produce(self) -> Activity:
        random = self._random
        while True:
            for _ in range(random.choice([1, 1, 2, 3, 5, 30])):
                self._add(random.choice([0, 100, 100, 5000, 5000, 70_000, 70_000, 600_000]))
            if random.random() < 0.08 and self._backlog_bytes() < _BACKLOG_BYTES:
                self._large.append(self._add(random.randint(8 * _MIB + 1, 26 * _MIB)))
                self._counts["files over 8 MiB"] += 1
            if random.random() < 0.5:
                is_large = self._large and random.random() < 0.04
                self._rewrite(random.choice(self._large[-2:] if is_large else self._recent()))
            yield random.uniform(0, 0.5)

    def consume(self) -> Activity:
        inbox = self._network.root / inbox_of(CONSUMED)
        hand = inbox.with_name("taken")
        while True:
            for file in self._network.files(inbox_of(CONSUMED)):
                with suppress(FileNotFoundError):  # The sink has just moved it aside.
                    file.rename(hand)
                    self._oracle.took(CONSUMED, str(file.relative_to(inbox)), hand)
                    hand.unlink()
                    self._counts["files consumed"] += 1
            yield 0.1

    def _recent(self) -> list[str]:
        return list(self._sizes)[-_RECENT:]

    def _backlog_bytes(self) -> int:
        return sum(self._sizes[name] for name in self._large if (self._out / name).exists())

    def _add(self, size: int) -> str:
        number = len(self._sizes)
        name = f"{number // 500}/{number % 3}/{number}.dat"
        (self._out / name).parent.mkdir(parents=True, exist_ok=True)
        self._rename_into_place(name, self._content(name, size))
        self._counts["files"] += 1
        return name

    def _rewrite(self, name: str) -> None:
        if not self._sizes[name]:
            return  # An empty file is a prefix of any other, which may rightly replace it.
        content = self._content(name, self._sizes[name] + self._random.choice([0, 0, 1000]))
        self._counts["rewrites"] += 1
        if self._random.random() < 0.5:
            with suppress(FileNotFoundError), (self._out / name).open("r+b") as file:
                file.write(content)
                self._oracle.wrote(name, content, overwrites=True)
                return
        self._rename_into_place(name, content)

    def _rename_into_place(self, name: str, content: bytes) -> None:
        draft = self._network.root / "being written"
        draft.write_bytes(content)
        self._oracle.wrote(name, content, overwrites=os.path.exists(self._out / name))
        draft.rename(self._out / name)

    def _content(self, name: str, size: int) -> bytes:
        self._sizes[name] = size
        self._counts["bytes written"] += size
        return self._random.randbytes(size)
