import hashlib
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fuzz.mutation import edits, mutated
from tests.xfer.formats.notices.texts import A, faults
from xfer.formats import notices

DECLARATION = "BagIt-Version: 1.0\nTag-File-Character-Encoding: UTF-8\n"
MANIFEST = f"{A}  data/100%25 a\n"
BAG = {
    "bagit.txt_proc": DECLARATION,
    "data/100% a": "abc",
    "manifest-md5.txt": MANIFEST,
    "bag-info.txt": "Payload-Oxum: 3.1\n",
    "tagmanifest-sha1.txt": f"{hashlib.sha1(DECLARATION.encode()).hexdigest()} bagit.txt\n",
    "tags/more": "",
}


@pytest.fixture
def bag(tmp_path):
    def bag(changes):
        for name, text in (BAG | changes).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            if text is not None:
                (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return notices.read(bytes(tmp_path), b"bagit.txt", b"_proc")

    return bag


@pytest.mark.parametrize(
    "changes",
    [
        {"bagit.txt_done": "of an earlier bag"},
        {"manifest-md5.txt": f"\ufeff\r\n{A.upper()}\t*./data/100%25 a "},
        {
            "bagit.txt_proc": "BagIt-Version: 0.97\r\nTag-File-Character-Encoding: UTF-16",
            "manifest-md5.txt": f"{A} data/100% a".encode("utf-16"),
            **dict.fromkeys(["bag-info.txt", "tagmanifest-sha1.txt"], b""),
        },
    ],
)
def test_all_of_a_bag_travels_but_its_renamed_notice(tmp_path, bag, changes):
    notice = bag(changes)
    assert [file.path.decode() for file in notice.files] == sorted(list(BAG)[1:])
    assert notice.kind == "bag" and not faults(tmp_path, notice)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"data/100% a": "abd"}, {b"data/100% a": ("checksum", True)}),
        ({"data/100% a": None, "bag-info.txt": None}, {b"data/100% a": ("missing", True)}),
        ({"data/x": "", "bag-info.txt": None}, {b"data/x": ("unlisted", True)}),
        ({"manifest-sha1.txt": ""}, {b"data/100% a": ("unlisted", True)}),
        ({"manifest-md5.txt": None}, {b"manifest-*.txt": ("missing", True)}),
        ({"bag-info.txt": "Payload-Oxum: 2.1"}, {b"bag-info.txt": ("size", False)}),
        ({"bagit.txt_proc": DECLARATION + "\n"}, {b"bagit.txt": ("checksum", False)}),
    ],
)
def test_each_file_at_fault_in_a_bag_is_named(tmp_path, bag, changes, expected):
    assert faults(tmp_path, bag(changes)) == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"manifest-md5.txt": MANIFEST * 2}, "line 2: it lists"),
        ({"manifest-md5.txt": f"{A} data/../../x\n"}, "must be relative"),
        ({"manifest-md5.txt": f"{A} bag-info.txt\n"}, "no payload file"),
        ({"manifest-md5.txt": b"\xff"}, "not in utf-8"),
        ({"manifest-md5.txt": ""}, "list no file"),
        ({"manifest-crc.txt": MANIFEST}, "crc is not a known"),
        ({"bagit.txt_proc": "\ufeff" + DECLARATION}, "byte-order mark"),
        ({"bagit.txt_proc": DECLARATION.replace("UTF-8", "punycode")}, "punycode is not known"),
    ],
)
def test_a_malformed_bag_is_refused(bag, changes, cause):
    assert cause in str(bag(changes).refusal)


def test_a_bag_is_held_to_the_manifest_that_was_read_and_to_regular_files(tmp_path, bag):
    (tmp_path / "up").symlink_to("..")
    notice = bag({})
    (tmp_path / "manifest-md5.txt").write_text(f"{MANIFEST}{A} data/more\n")
    assert set(faults(tmp_path, notice)) == {b"manifest-md5.txt", b"up"}
    os.mkfifo(tmp_path / "manifest-sha1.txt")
    assert "not a regular file" in str(bag({}).refusal)


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(BAG)), edits)
def test_a_damaged_bag_passes_only_with_its_payload_whole(tmp_path, bag, name, edits):
    notice = bag({name: mutated(BAG[name].encode(), edits)})
    if not notice.refusal and not faults(tmp_path, notice):
        assert len(notice.files) == 5 and (tmp_path / "data/100% a").read_text() == "abc"
