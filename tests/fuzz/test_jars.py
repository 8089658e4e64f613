"""A jar or a manifest is refused as damaged, or else means one thing to every reader."""

import io
import zipfile

from hypothesis import event, given
from hypothesis import strategies as st
from msgspec import structs

from tests import forging, support
from tests.fuzz.mutation import edits, many, mutated
from tests.support import KEY, MIB
from xfer.base.errors import DamagedPacket
from xfer.formats.packet import manifest
from xfer.formats.packet.jar import Manifest, Packet

BUNDLE = support.header()
PIECE = structs.replace(
    BUNDLE, packet=1, packets=2, parent=support.shipment(2), file_digest="ab", into_depth=1
)
SURVEY = structs.replace(BUNDLE, purpose="survey", inboxes=("marker",))
FILES = [
    forging.entry(BUNDLE, b"a", attributes=((b"user.a", b"b"),), mtime_ns=-1),
    forging.entry(BUNDLE, b"d", b"", "directory"),
    forging.entry(BUNDLE, b"d/caf\xe9 " + "é".encode() * 40, b"a", "symlink"),
]
SAMPLES = [
    (BUNDLE, FILES),
    (PIECE, [forging.entry(PIECE, b"large", size=8 * MIB + 4, offset=8 * MIB, holes="some")]),
    (SURVEY, FILES[:2]),
]
samples = st.sampled_from(SAMPLES)


def check(jar):
    try:
        packet = Packet(memoryview(jar))
        entries, payloads = packet.verify(crcs=True)
    except DamagedPacket:
        return False
    with zipfile.ZipFile(io.BytesIO(jar)) as oracle:
        names = oracle.namelist()
        assert len(set(names)) == len(names)
        assert oracle.read("META-INF/MANIFEST.MF") == packet.manifest.text
        ours = [(e.name.decode(), bytes(p)) for e, p in zip(entries, payloads, strict=False)]
        assert [(name, oracle.read(name)) for name in names[2:]] == ours
        assert len(ours) == (0 if packet.is_hollow else len(entries))
    again = forging.manifest_of(packet.header, [(entry, b"") for entry in entries])
    assert manifest.read_header(again) == packet.header
    if packet.header.purpose != "survey":  # Its entries' offsets mean nothing, and are not kept.
        assert manifest.read_entries(again, packet.header) == entries
    return True


def test_the_samples_are_sound():
    assert all(check(forging.jar(header, KEY, contents)) for header, contents in SAMPLES[:2])
    assert check(Manifest(forging.manifest_of(*SAMPLES[2]), KEY).hollow())


@many
@given(samples, edits)
def test_no_changed_jar_is_accepted(sample, edits):
    jar = forging.jar(sample[0], KEY, sample[1])
    changed = mutated(jar, edits)
    assert not check(changed) or changed == jar


@many
@given(samples, edits, st.booleans())
def test_a_changed_manifest_signed_again(sample, edits, is_hollow):
    header, contents = sample
    text = mutated(forging.manifest_of(header, contents), edits)
    jar = Manifest(text, KEY).hollow() if is_hollow else forging.jar(header, KEY, contents, text)
    event("accepted", check(jar))


names = st.lists(
    st.sampled_from(b"a|A|/|%|%41|%2F|%00|\0|\\|\xff|\xc3\xa9|META-INF|/MANIFEST.MF".split(b"|")),
    min_size=1,
    max_size=3,
).map(b"".join)


@many
@given(st.lists(st.tuples(names, st.sampled_from(["file", "directory"])), max_size=3))
def test_any_names_with_zip_headers_to_match(named):
    contents = [forging.entry(BUNDLE, b"", b"", kind, name=name) for name, kind in named]
    event("accepted", check(forging.jar(BUNDLE, KEY, contents)))
