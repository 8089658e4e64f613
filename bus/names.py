"""Names of nodes and resources, the ids in them, and what releasing a name frees.

A resource is whatever a node holds for a shipment, such as a queued packet. Its name has the
form `ORIGIN/ID/...`. Releasing a name frees everything named below it, and nothing above it.
"""

import re
from collections.abc import Hashable, Iterable
from itertools import accumulate
from random import Random
from typing import Generic, TypeVar

from bus.clock import Clock

NODE = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
ID = r"[0-9a-f]{14}-[0-9a-f]{8}"

is_node = re.compile(NODE).fullmatch
is_id = re.compile(ID).fullmatch
is_shipment = re.compile(f"{NODE}/{ID}").fullmatch

# The highest counter that we adopt from a peer, which is a time in the year 3111. A higher one
# could make our own overflow its 14 digits.
_HIGHEST_COUNTER = 1 << 55

R = TypeVar("R", bound=Hashable)


def owner(name: str) -> str:
    return name.partition("/")[0]


def id_of(name: str) -> str:
    return name.split("/")[1]


class Ids:
    """Makes ids that sort in the order made, and differ even on a node restored from a backup."""

    def __init__(self, clock: Clock, random: Random) -> None:
        self._clock = clock
        self._random = random
        self._last = 0

    def next(self) -> str:
        self._last = max(self._last + 1, self._clock.utc_us)
        return f"{self._last:014x}-{self._random.getrandbits(32):08x}"

    def move_past(self, used: str, is_from_own_log: bool = False) -> None:
        """Make every later id sort after that one."""
        counter = int(used[:14], 16) if is_id(used) else 0
        self._last = max(self._last, counter if is_from_own_log else min(counter, _HIGHEST_COUNTER))


class Holdings(Generic[R]):
    """An index of resources by name. A resource may have several names, and any one frees it."""

    def __init__(self) -> None:
        self._under: dict[str, dict[R, None]] = {}
        self._freed_by: dict[R, set[str]] = {}

    def __contains__(self, resource: R) -> bool:
        return resource in self._freed_by

    def __len__(self) -> int:
        return len(self._freed_by)

    def under(self, name: str) -> list[R]:
        return list(self._under.get(name, ()))

    def hold(self, resource: R, names: Iterable[str]) -> None:
        above = {up for name in names for up in accumulate(name.split("/"), "{}/{}".format)}
        self._freed_by.setdefault(resource, set()).update(above)
        for name in above:
            self._under.setdefault(name, {})[resource] = None

    def drop(self, resource: R) -> None:
        for name in self._freed_by.pop(resource):
            del self._under[name][resource]
            if not self._under[name]:
                del self._under[name]

    def release(self, name: str) -> list[R]:
        freed = self.under(name)
        for resource in freed:
            self.drop(resource)
        return freed
