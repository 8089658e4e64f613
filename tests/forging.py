"""Packets and batches that are well signed, but say whatever a test likes."""

from itertools import count

from msgspec import structs
from zlib_ng.zlib_ng import crc32

from bus import signed_streams
from bus.signed_streams import Chain, Position
from xfer.formats import event_lines
from xfer.formats.packet import manifest, zip_layout
from xfer.formats.packet.digests import XXH3
from xfer.formats.packet.jar import Manifest, _member
from xfer.formats.packet.manifest import Entry

TIME = "2027-01-01T00:00:00.000000Z"
_streams = count(1)


def entry(header, path, content=b"data", kind="file", **changes):
    """An entry, and its payload."""
    name, size = manifest.entry_name(header, path, kind), len(content)
    made = Entry(name, path, kind, size, 0o644, 0, 0, size, XXH3.of(content))
    return structs.replace(made, **changes), content


def manifest_of(header, contents):
    sections = (manifest.write_entry(entry, b"XXH3-128") for entry, _ in contents)
    return manifest.write_header(header) + b"".join(sections)


def jar(header, key, contents, text=None):
    """Laid out as the product's writer would, without any of its limits."""
    is_large = [entry.length >= zip_layout.ALIGNED_FROM for entry, _ in contents]
    signed = Manifest(manifest_of(header, contents) if text is None else text, key)
    head, meta = signed.head(any(is_large))
    body, members = bytearray(), []
    for (entry, payload), aligned in zip(contents, is_large, strict=True):
        members.append(_member(entry, crc32(payload), len(body)))
        start = zip_layout.data_start(len(body), entry.name, aligned)
        body += zip_layout.local_header(members[-1], start) + payload
    return head + body + zip_layout.directory(meta, members, len(head), len(head) + len(body))


class Author:
    """Signs batches that follow one another, in any name."""

    def __init__(self, name, key):
        self.name, self.key, self._ends = name, key, {}

    def batch(self, topic, *said):
        """Each thing said is an event, or the text of a line from its verb on."""
        lines = "".join(
            f"{TIME} {self.name} {one}\n"
            if isinstance(one, str)
            else event_lines.to_line(TIME, self.name, one)
            for one in said
        )
        start = self._ends.get(topic) or Position(f"{next(_streams):014x}-00000000")
        batch = signed_streams.seal(Chain(topic, self.name), start, lines.encode(), TIME, self.key)
        self._ends[topic] = batch.end
        return batch
