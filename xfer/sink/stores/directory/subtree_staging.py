"""Find the directories that an inbox lacks. Each is staged whole, and delivered by one rename.

That only saves time. If anything stands in the way, its files can still be delivered one by one.
"""

from collections.abc import Iterable

from msgspec import Struct

from xfer.formats.packet.manifest import Entry
from xfer.sink.stores.directory.inbox import InboxTree

# A nested path is passed whole to system calls, so its length and depth are limited.
_MOST_BYTES, _MOST_LEVELS = 900, 32
_MOST_REMEMBERED = 20_000


class Subtree(Struct, array_like=True):
    """A new directory and what it holds. Intents store the fields by position."""

    top: bytes
    indexes: list[int]  # Of the entries that are staged in it.


def nestable(entries: list[Entry]) -> list[tuple[int, bytes]]:
    """The indexes and paths of the entries that may be staged in a subtree."""
    files = [(n, entry.path) for n, entry in enumerate(entries) if entry.kind != "directory"]
    return [(n, p) for n, p in files if len(p) < _MOST_BYTES and p.count(b"/") < _MOST_LEVELS]


def find(
    tree: InboxTree, paths: Iterable[tuple[int, bytes]], lately_staged: set[bytes]
) -> list[Subtree]:
    """The missing directories of these paths, but for those that earlier shipments will make."""
    within: dict[bytes, Subtree | None] = {b"": None}
    found: list[Subtree] = []

    def judge(directory: bytes) -> Subtree | None:
        unknown = []
        while directory not in within:
            unknown.append(directory)
            directory = directory.rpartition(b"/")[0]
        subtree = within[directory]
        for directory in reversed(unknown):
            if not (subtree or directory in lately_staged) and tree.first_missing(directory):
                found.append(subtree := Subtree(directory, []))
            within[directory] = subtree
        return subtree

    for index, path in paths:
        directory = path.rpartition(b"/")[0]
        if subtree := within[directory] if directory in within else judge(directory):
            subtree.indexes.append(index)
    if len(lately_staged) > _MOST_REMEMBERED:
        lately_staged.clear()
    lately_staged.update(within)
    return found


def directories_of(top: bytes, paths: Iterable[bytes]) -> list[bytes]:
    """The directories from `top` down to each of the paths, each before those inside it."""
    found = {top}
    for directory in {path.rpartition(b"/")[0] for path in paths}:
        while len(directory) > len(top) and directory not in found:
            found.add(directory)
            directory = directory.rpartition(b"/")[0]
    return sorted(found)
