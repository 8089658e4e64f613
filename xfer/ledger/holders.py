"""Which sinks hold a file, and which of their receipts count towards freeing its original."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct, structs


class Holders(Struct, frozen=True, cache_hash=True):
    """The sinks that have given a receipt for one version of a file. Immutable and hashable."""

    confirmed: frozenset[str] = frozenset()  # Only these sinks' receipts count.
    # Sinks that were restored from a backup after their receipt, and have not confirmed the file
    # again. They may have lost it. No sink is both confirmed and restored.
    restored: frozenset[str] = frozenset()
    unsound: frozenset[str] = frozenset()  # Holders whose copy an audit found missing or altered.

    @classmethod
    def of(cls, receipts: Iterable[str], restored: Iterable[str] = ()) -> "Holders":
        """From the sinks that gave a receipt, and any sinks that have been restored since."""
        gave = frozenset(receipts)
        void = gave.intersection(restored)
        return cls(gave - void, void)

    def __bool__(self) -> bool:
        return bool(self.confirmed or self.restored)

    def with_receipt(self, sink: str) -> "Holders":
        return Holders(self.confirmed | {sink}, self.restored - {sink}, self.unsound)

    def with_restored(self, sink: str) -> "Holders":
        if sink not in self.confirmed:
            return self
        return Holders(self.confirmed - {sink}, self.restored | {sink}, self.unsound)

    def with_unsound(self, sink: str) -> "Holders":
        if sink not in self.confirmed:
            return self
        return structs.replace(self, unsound=self.unsound | {sink})

    def encode(self) -> str:
        """As the indexes store it, such as `a,b?,a!`: `?` marks restored, and `!` unsound."""
        marked = (("", self.confirmed), ("?", self.restored), ("!", self.unsound))
        return ",".join(sink + mark for mark, sinks in marked for sink in sorted(sinks))

    @staticmethod
    @lru_cache(1024)  # A scan decodes this for every file, and nearly all have the same holders.
    def decode(text: str) -> "Holders":
        words = text.split(",") if text else []
        confirmed = frozenset(word for word in words if word[-1] not in "?!")
        restored = frozenset(word[:-1] for word in words if word.endswith("?"))
        unsound = frozenset(word[:-1] for word in words if word.endswith("!"))
        return Holders(confirmed, restored - confirmed, unsound)
