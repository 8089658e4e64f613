"""A survey gives back the looks that it was made of."""

import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from tests import forging
from tests.support import KEY, header
from xfer.base.errors import DamagedPacket
from xfer.formats.packet import manifest
from xfer.formats.packet.jar import ENTRY_LIMIT, Manifest, Packet
from xfer.formats.packet.survey_packet import PieceLook, read_survey, write_survey

SURVEY = structs.replace(header(), purpose="survey")
looks = st.builds(
    PieceLook,
    path=st.binary(max_size=300),
    kind=st.sampled_from(["file", "directory", "symlink"]),
    size=st.integers(0, 1 << 63),
    mode=st.integers(0, 0o7777),
    mtime_ns=st.integers(-(10**27), 10**27),  # Some file systems keep 64 bits of seconds.
)


@given(st.lists(looks, max_size=5))
def test_any_path_and_time_come_back_from_a_valid_jar(made_of):
    jar = write_survey(SURVEY, KEY, made_of)
    assert read_survey(Packet(jar)) == made_of
    text = zipfile.ZipFile(io.BytesIO(jar)).read("META-INF/MANIFEST.MF")
    assert max(map(len, text.splitlines(keepends=True))) <= 72


def test_the_first_release_wrote_them_as_entries():
    entry = forging.entry(SURVEY, b"d/a", b"data", mtime_ns=5)
    jar = Manifest(forging.manifest_of(SURVEY, [entry]), KEY).hollow()
    assert read_survey(Packet(jar)) == [PieceLook(b"d/a", "file", 4, entry[0].mode, 5)]


@pytest.mark.parametrize(
    "text",
    [
        "[",
        "[" * 100_000,
        '[["YQ==","pipe",0,0,0]]',
        '[["?","file",0,0,0]]',
        f'[["YQ==","file",0,0,{"9" * 100_000}]]',
        f'[["YQ==","file",0,0,0,{"[" * 100_000}]]',
        "[" + ",".join(['["YQ==","file",0,0,0]'] * (ENTRY_LIMIT + 1)) + "]",
    ],
    ids=["cut", "deep", "kind", "path", "number", "deep extra", "many"],
)
def test_malformed_looks_are_damage(text):
    jar = Manifest(manifest.write_header(structs.replace(SURVEY, looks=text)), KEY).hollow()
    with pytest.raises(DamagedPacket, match="malformed"):
        read_survey(Packet(jar))
