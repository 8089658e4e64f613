import os
import re
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fuzz.mutation import edits, mutated
from tests.programs import program
from tests.xfer.formats.notices.texts import BSD, CNM, GNU, KINDS, PATHS, PLAIN, TEXTS, A, B, faults
from xfer.formats import notices
from xfer.formats.notices.model import LIMIT
from xfer.fs.paths import check_path

HABITS = [
    lambda text: text.replace("\n", "\r\n"),
    lambda text: text.replace("\n", "\r"),
    lambda text: "\ufeff" + text,
    lambda text: "\n" + text.replace("\n", "\n\n"),
    lambda text: " " + text.replace("\n", " \t\n  "),
    lambda text: text.replace(A, A.upper()).replace(B, B.upper()),
    lambda text: text.replace("a.fits", "./a.fits").replace("sub/", "sub//./"),
    lambda text: text.replace('"size": 3', '"size": 3.0').replace('"size": 9', '"size": "9"'),
    str.rstrip,
]


@pytest.mark.parametrize(("text", "kind"), KINDS, ids=range(len(KINDS)))
def test_each_kind_is_known_by_its_text_however_it_was_saved(drop, read, text, kind):
    clean = read(text)
    assert (clean.kind, [file.path for file in clean.files]) == (kind, PATHS)
    assert not clean.is_unfinished and not faults(drop, clean)
    for habit in HABITS:
        notice = read(habit(text))
        assert (notice.kind, notice.files) == (kind, clean.files)
    for encoding in ("utf-16", "utf-16-be"):
        assert "UTF-16" in str(read(text.encode(encoding)).refusal)


@pytest.mark.parametrize(
    "command",
    [
        *("md5sum", "sha1sum -b", "sha224sum", "sha256sum --tag", "sha384sum", "sha512sum"),
        *("b2sum", "b2sum --tag", "openssl md5", "openssl sha256", "openssl sha3-256"),
    ],
)
def test_lists_from_the_real_tools_pass_until_a_file_changes(drop, read, command):
    program(command.split()[0])
    names = [*PATHS, b"x) = y", b"\xe9", *([b"b\\c\nd"] * ("sum" in command))]
    for name in names[2:]:
        (drop / os.fsdecode(name)).write_bytes(name)
    notice = read(subprocess.check_output([*command.split(), *names], cwd=drop))
    assert [file.path for file in notice.files] == names and not faults(drop, notice)
    (drop / "a.fits").write_bytes(b"abd")
    assert faults(drop, notice) == {b"a.fits": ("checksum", True)}


def test_names_that_only_look_like_something_else_are_names(read):
    names = [b"{1}.fits", b"year=2026/a", b"b\\c", b"*s"]
    notice = read(b"# night 3; object = M31\n" + b"\n".join([*names, b"notice"]))
    assert [file.path for file in notice.files] == names
    assert [file.path for file in read(f"{A}  *s\n{A} b\\c\n").files] == [b"*s", b"b\\c"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "must be relative") for name in ("/a", "../a", "sub/../a.fits", ".xfer/id", ".")),
        ("sub/", "directory"),
        ("./sub/b (1).fits", "twice"),
        ("notice_proc", "kept for the notice"),
        ("x" * 5000, "limit"),
    ],
    ids=range(9),
)
def test_a_bad_name_spoils_any_kind(read, name, cause):
    for text in TEXTS:
        notice = read(text.replace("a.fits", name))
        assert cause in str(notice.refusal) and len(str(notice.refusal)) < 400
        assert not notice.files and not notice.is_unfinished


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n# none\n", "lists no file"),
        (GNU + "c.fits\n", "line 3: c.fits has no checksum"),
        ((PLAIN + GNU).replace("\n", "\r\n"), "line 3: .* has a checksum"),
        (GNU.replace(A, A + "0"), "33 hex digits"),
        (BSD.replace("MD5", "MD4"), "MD4 is not a known"),
        (BSD.replace(A, A[1:]), "not the 32 hex digits"),
        (f"\\{A}  a\\b\n", "no known escape"),
        ("x" * (1 << 20), "line 1 is past"),
        (CNM.replace('"uri": "s3://bucket/x",', ""), "missing required field `uri`"),
        (CNM.replace('"size": 3', '"size": -3'), r"files\[0\].size"),
        (CNM.replace('"size": 3', '"size": 3, "checksumType": "crc"'), "crc is not a known"),
        (CNM.replace('"files"', '"filegroups": [], "files"'), "either files or filegroups"),
        (CNM.replace('"trace"', '"response"'), "response to a CNM"),
        (CNM.replace("[1]", "[" * 200_000), "nested too deeply"),
        ("OBJECT = A;" * 100, "out of place"),
    ],
    ids=range(15),
)
def test_a_refusal_names_its_cause(read, text, cause):
    assert re.search(cause, str(read(text).refusal))


def test_only_a_regular_file_within_the_limit_is_read(drop):
    with open(drop / "huge", "wb") as file:
        file.truncate(LIMIT + 1)
    os.mkfifo(drop / "fifo")
    (drop / "link").symlink_to("a.fits")
    for name, cause in {b"huge": "64 MiB", b"fifo": "regular", b"link": "regular"}.items():
        notice = notices.read(bytes(drop), name)
        assert cause in str(notice.refusal) and notice.text == b""


def test_every_beginning_of_a_notice_looks_unfinished(read):
    for text, kind in KINDS:
        for end in range(len(text.rstrip())):
            shows = kind in ("pdr", "cnm") or not text[:end].endswith("\n")
            notice = read(text[:end], {"pdr": "N.PDR", "cnm": "n.json"}.get(kind, "n"))
            assert notice.is_unfinished == shows, text[:end]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(TEXTS), edits)
def test_a_damaged_notice_is_refused_in_one_line_or_stays_in_its_directory(drop, read, text, edits):
    notice = read(mutated(text.encode(), edits))
    assert bool(notice.files) != bool(notice.refusal)
    assert not re.search("[\0-\x1f]", str(notice.refusal))
    for file in notice.files:
        check_path(file.path)
    checks = notices.check(bytes(drop), notice)
    if reply := notices.reply(notice, checks, 0, 0):
        is_good = bool(checks) and not any(check.fault for check in checks)
        assert bool(re.search(rb'SHORTPAN;\n.*"SUCCESSFUL"|"SUCCESS"', reply.text)) == is_good
