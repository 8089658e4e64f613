import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bus import log_lines
from tests import support
from tests.support import KEY
from xfer.base.errors import DamagedPacket
from xfer.formats import event_lines, events
from xfer.formats.packet import manifest
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.packet.jar import Packet, PacketWriter
from xfer.formats.packet.manifest import Entry
from xfer.formats.packet.zip_layout import ALIGNED_FROM, PAGE

paths = st.one_of(
    st.binary(min_size=1, max_size=200),
    st.text(min_size=1, max_size=100).map(str.encode),
    st.sampled_from([b"META-INF/MANIFEST.MF", b"meta-inf", b"%41", b" a ", b"a\r\n b", b"a\\b"]),
)
attributes = st.lists(
    st.tuples(st.sampled_from([b"user.a", b"user.\xff :"]), st.binary()), max_size=2
)
files = st.dictionaries(
    paths,
    st.tuples(
        st.binary() | st.integers(ALIGNED_FROM - 1, ALIGNED_FROM + 5).map(bytes),
        st.integers(0, 0o777),
        st.integers(-(1 << 70), 1 << 70),
        attributes.map(tuple),
    ),
    max_size=5,
)


def build(files, algorithm="xxh3", repeat=1):
    header = support.header(algorithm=algorithm)
    size = sum(len(content) for content, *_ in files.values())
    writer = PacketWriter(header, size * repeat, len(files) * repeat, sum(map(len, files)) * repeat)
    entries = []
    for path, (content, mode, mtime_ns, pairs) in [*files.items()] * repeat:
        name, size = manifest.entry_name(header, path, "file"), len(content)
        digest = ALGORITHMS[algorithm].of(content)
        entries.append(Entry(name, path, "file", size, mode, mtime_ns, 0, size, digest, "", pairs))
        payload = writer.place(name, size)
        payload[:] = content
        assert writer.add(entries[-1], payload)
    signed, jar = writer.finish(header, KEY)
    return header, entries, signed, bytes(jar)


SAMPLE = {b"a": (b"first", 0o644, 0, ()), b"d/b": (b"second", 0o600, 1, ())}


@given(files, st.sampled_from(list(ALGORITHMS)))
def test_any_packet_comes_back_the_same_and_zipfile_agrees(files, algorithm):
    header, entries, signed, jar = build(files, algorithm)
    contents = [content for content, *_ in files.values()]
    packet = Packet(memoryview(jar))
    read, payloads = packet.verify(crcs=True)
    assert (packet.header, read, list(map(bytes, payloads))) == (header, entries, contents)
    assert Packet(signed.hollow()).verify() == (entries, [])
    with zipfile.ZipFile(io.BytesIO(jar)) as oracle:
        first, _, *rest = oracle.infolist()
        assert first.filename == "META-INF/MANIFEST.MF"
        assert [oracle.read(info) for info in rest] == contents
        assert not any(info.filename.upper().startswith("META-INF/") for info in rest)
    for line in signed.text.split(b"\r\n"):
        assert len(line) <= 70 and line.decode().encode() == line


@pytest.mark.parametrize("mode", [0o777, 0o755])
def test_a_header_made_from_the_log_is_written_as_the_first_was(mode):
    plan = events.Planned(support.shipment(), ("archive",), "xxh3", directory_mode=f"{mode:o}")
    line = event_lines.to_line(log_lines.timestamp(0), "summit", plan)
    first, again = (
        manifest.write_header(manifest.header_of(one, support.TOPIC, KEY.public))
        for one in (plan, event_lines.from_line(log_lines.parse(line.strip())))
    )
    assert first == again
    assert first.endswith(b"Xfer-Algorithm: xxh3\r\nXfer-Directory-Mode: %o\r\n\r\n" % mode)


def test_a_large_entry_starts_on_a_page():
    content = b"needle" + bytes(ALIGNED_FROM)
    jar = build(SAMPLE | {b"large": (content, 0o644, 0, ())})[3]
    assert jar.index(b"needle") % PAGE == 0


def test_no_flipped_bit_and_no_cut_goes_unnoticed():
    jar = build(SAMPLE)[3]
    flipped = (jar[:at] + bytes([jar[at] ^ 1]) + jar[at + 1 :] for at in range(len(jar)))
    for damaged in (*flipped, *(jar[:end] for end in range(len(jar))), jar + b"\0"):
        with pytest.raises(DamagedPacket):
            Packet(memoryview(damaged)).verify(crcs=True)


def test_a_path_given_twice_is_refused():
    with pytest.raises(DamagedPacket, match="twice"):
        Packet(memoryview(build(SAMPLE, repeat=2)[3])).verify()


def test_attributes_outside_user_are_refused():
    jar = build({b"a": (b"", 0o755, 0, ((b"security.capability", b"x"),))})[3]
    with pytest.raises(DamagedPacket, match=r"user\.\*"):
        Packet(memoryview(jar)).verify()
