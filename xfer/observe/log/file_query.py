"""Interpret what a user types to name a file, and match it against the log's events."""

import os
import re
from collections.abc import Callable, Iterable

from bus.names import ID, NODE
from xfer.base import globs
from xfer.base.errors import UsageError
from xfer.formats import events as ev
from xfer.fs import paths
from xfer.observe.log.search import SearchableLog, SearchTerm

# The events that name a file: those that place it in a shipment, and then all of them.
ShipmentMention = ev.File | ev.Planned | ev.Listed
Mention = ShipmentMention | ev.Skipped | ev.Failed | ev.Changed | ev.Unsound | ev.OfNotice

_WILD = re.compile(rb"(?<![^/])\*\*+/|[*?]|" + globs.BRACKETS.encode())
_SHIPMENT = re.compile(rf"({NODE}/{ID})(?:/{NODE})?|({ID})")


def shipment_in(text: str) -> str | None:
    """Return the shipment that the text names, as ORIGIN/ID or a bare ID, or else None.

    A trailing `/SINK` is dropped.
    """
    match = _SHIPMENT.fullmatch(text.strip())
    return match and (match[1] or match[2])


class FileQuery:
    """A query for files: a path at the origin or a sink, a path's tail, a glob, digest or shipment.

    A directory stands for everything in it, and so does a glob that matches the directory. A file
    whose name merely looks like a glob or a digest is found too.
    """

    def __init__(self, text: bytes, log: SearchableLog) -> None:
        if not text or b"\0" in text or len(text) > 2 * paths.PATH_LIMIT:
            advice = "Give a path, a glob, a digest or a shipment."
            raise UsageError(f"that cannot name a file. {advice}")
        self.tail = os.path.normpath(text)
        parent, self.name = os.path.split(os.path.abspath(text))
        self.absolute = os.path.join(os.path.realpath(parent), self.name)
        is_hex = re.fullmatch(rb"[0-9a-fA-F]{32}|[0-9a-fA-F]{64}", text.strip())
        self.digest = text.strip().decode().lower() if is_hex else None
        self.shipment = shipment_in(os.fsdecode(text))
        self.private = paths.is_private(self.name)
        self.is_glob = bool(_WILD.search(self.tail))
        self._pattern = self.absolute if self.tail.startswith(b"..") else self.tail
        self._is_like = _matcher(self._pattern) if self.is_glob else _matcher()
        self._is_below_like = _matcher(self.absolute + b"/*") if self.is_glob else _matcher()
        # If the query names a directory in an inbox, its path within that inbox.
        self.in_inbox: bytes | None = None
        self._in_inboxes: list[bytes] = []
        if self.is_glob and b"/" in self.tail:
            self._in_inboxes = self._within_inboxes(log, _WILD.split(self.absolute)[0])
        in_inboxes = (b"/" + each + more for each in self._in_inboxes for more in (b"", b"/*"))
        self._is_like_in_inbox = _matcher(*in_inboxes)
        self._runs = [
            [SearchTerm.of_path(run) for run in _WILD.split(pattern)]
            for pattern in [self._pattern, *self._in_inboxes]
        ]

    def look_in_inboxes(self, log: SearchableLog) -> bool:
        """Check whether the query names a directory in an inbox. This costs searches of the log.

        If it does, files that have yet to arrive in that directory match from then on.
        """
        if self.is_glob or not (within := self._within_inboxes(log, self.absolute + b"/")):
            return False
        self.in_inbox = within[0]
        return True

    def terms(self) -> list[SearchTerm]:
        """Return terms such that every line which mentions a matching file holds one of them."""
        if self.private:
            return [SearchTerm.of_id(self.private[1].decode())]
        if self.shipment:
            return [SearchTerm.of_id(self.shipment)]
        if self.is_glob:
            longest = {max(runs, key=lambda run: len(run.text)) for runs in self._runs}
            return [run if run.text else SearchTerm(b" source=", ()) for run in longest]
        if self.in_inbox == b"" or self.tail == b".":
            return [SearchTerm(b" source=", ())]
        if b"/" not in self.tail or not self.name:
            digests = [SearchTerm.of_id(self.digest)] if self.digest else []
            return [SearchTerm.of_path(self.name or b"/"), *digests]
        # Include the directory's name, because a million files may have the same name.
        ends = {b"/".join(path.split(b"/")[-2:]) for path in (self.tail, self.absolute)}
        starts = (SearchTerm.of_path(self.name, before) for before in (b" path=", b' path="'))
        return [*map(SearchTerm.of_path, ends), *starts]

    def may_be_in(self, raw: bytes) -> bool:
        """Say whether a raw line could match. This is far cheaper than parsing the line."""
        if b" source=" not in raw:
            return False
        return not self.is_glob or any(all(r.text in raw for r in runs) for runs in self._runs)

    def may_match(self, event: Mention) -> bool:
        """Say whether the event could be about a matching file.

        This errs towards yes, since a file's path at a sink is known only from the receipts.
        """
        if not event.source:
            return False
        if self.identifies(event) or self.names_any([event.source, event.path]):
            return True
        parts = event.path.split(b"/")
        leading = (b"/" + b"/".join(parts[:count]) for count in range(1, len(parts) + 1))
        may_be_in_an_inbox = self.name in parts and any(map(self.absolute.endswith, leading))
        return bool(event.path) and (may_be_in_an_inbox or self.names_in_inbox(event.path))

    def identifies(self, event: ev.Event) -> bool:
        """Say whether the event has the digest, shipment or private name that the query gives."""
        if isinstance(event, ev.Unsound):
            return event.digest == self.digest
        if not isinstance(event, ShipmentMention):
            return False
        if self.private:
            is_its = event.shipment.endswith(self.private[1].decode())
            return is_its and isinstance(event, ev.File) and event.index == int(self.private[2])
        if self.shipment:
            return self.shipment in (event.shipment, event.shipment.partition("/")[2])
        return isinstance(event, ev.File) and event.digest == self.digest

    def names_any(self, candidates: Iterable[bytes]) -> bool:
        return any(self.names_itself(path) or self._names_above(path) for path in candidates)

    def names_itself(self, path: bytes) -> bool:
        is_named = path in (self.absolute, self.tail) or path.endswith(b"/" + self.tail)
        return is_named or bool(self._is_like(path))

    def names_in_inbox(self, path: bytes) -> bool:
        """Say whether a file would match once it had this path in the inbox that is queried."""
        if self.in_inbox is not None:
            return not self.in_inbox or paths.lies_in(path, self.in_inbox)
        return bool(self._is_like_in_inbox(b"/" + path))

    def _names_above(self, path: bytes) -> bool:
        """Say whether the query names a directory that the path lies in."""
        if self.shipment:
            return False
        if paths.lies_in(path, self.absolute) or b"/%b/" % self.tail in b"/" + path:
            return True
        if not self.is_glob:
            return False
        # `o*` must not match everything that was sent from under `/opt`, unless the current
        # directory is `/`.
        if path.startswith(b"/") and b"/" not in self._pattern:
            return bool(self._is_below_like(path))
        while path := path.rpartition(b"/")[0]:
            if self._is_like(path):
                return True
        return False

    def _within_inboxes(self, log: SearchableLog, fixed: bytes) -> list[bytes]:
        """Return the query relative to each logged inbox that its literal prefix `fixed` is in."""
        found, inbox = [], fixed
        while inbox := inbox.rpartition(b"/")[0]:
            term = SearchTerm.of_value("inbox", inbox)
            found_events = log.find([SearchTerm(term.text + b" ", term.words)])
            if any(getattr(logged.event, "inbox", None) == inbox for logged in found_events):
                found.append(self.absolute[len(inbox) + 1 :])
        return found


def _matcher(*patterns: bytes) -> Callable[[bytes], object]:
    """Match globs as a watch does: one without a slash is matched against the file's name.

    A relative glob with a slash may match the end of a path.
    """
    texts = [os.fsdecode(pattern) for pattern in patterns]
    matches = globs.matcher(f"**/{text}" if text.find("/") > 0 else text for text in texts)
    relative = globs.matcher(f"**/{t}" if "/" in t else t for t in texts if t[0] != "/")
    return lambda path: matches(path[1:]) if path.startswith(b"/") else relative(path)
