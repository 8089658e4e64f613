"""The real rsync says what each set of rules, and each list, must choose."""

import io
import os
import random
import subprocess

import pytest

from tests.support import write
from xfer.api.arguments import rate_of
from xfer.base import external_sort
from xfer.base.errors import UsageError
from xfer.origin.inputs.send import choose_scanner, files_from_list
from xfer.origin.inputs.send.include_exclude import IncludeExcludeFilter, rules_from
from xfer.origin.inputs.send.job_and_tally import SendJob

FILES = "a b.c x.o a.d/b.c a.d/x.o foo/bar foo/a/bar foo/a/b/bar foo/x.o/in lib/foo lib/a/foo/b.c"
ODD = ["s p", "st*r", "b\\s", "[x]", "B9", "é", "]", "a-"]
PATTERNS = r"""
    * ** *** */ /* /** /*/ *.c *.o *.o/ ?.? foo foo/ /foo /top /top/foo /top/foo/ top/ foo/* foo/**
    foo/*** /foo/*** /top/*** foo/*/bar foo/**/bar /foo/**/bar **/bar **/foo **bar a/bar a/b f**r
    /**/b.c a**/ */*/* [a-c] [!a-c] [^a]* [[:upper:]][[:digit:]] []] a[x-] st\*r b\s b\\s* \[x] ?? é
    *o*/*a* **a*/b** a.d/*** ***/ lib/**/ *a*r foo[/]bar foo?bar /
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("choosing") / "top"
    for name in FILES.split() + ODD:
        write(top / name)
    (top / "foo/empty").mkdir()
    (top / "link").symlink_to("foo")
    return top


def by_rsync(top, *arguments):
    command = ["rsync", "-an8", "--out-format=%n", *arguments, top.parent / "none"]
    names = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    names = (name.rstrip(b"/") for name in names if not name.startswith(b"created directory"))
    return sorted(set(names) - {b"."})


def by_xfer(job, home=b"/nowhere"):
    lots = list(choose_scanner.scanner_for(job, choose_scanner.roots_of(job)[0], home))
    assert not [problem for lot in lots for problem in lot.problems]
    return sorted(original.path for lot in lots for original in lot.originals)


def test_rules_choose_what_rsync_chooses(top):
    chance = random.Random(1)
    cases = [[("-", pattern)] for pattern in PATTERNS]
    cases += [[("+", "*/"), ("+", "*.c"), ("-", "*")], [("-", "*"), ("-", "!"), ("+", "- a")]]
    for _ in range(50):
        rules = [(chance.choice("++-"), chance.choice(PATTERNS)) for _ in range(3)]
        cases.append([*rules, ("-", chance.choice(["*", "bar", "*.?"]))])
    for number, case in enumerate(cases):
        source = f"{top}{('', '/.', '/')[number % 3]}"
        flags = [f"--{'include' if sign == '+' else 'exclude'}={text}" for sign, text in case]
        rules = rules_from((sign.encode(), text.encode()) for sign, text in case)
        chosen = by_xfer(SendJob(paths=(source.encode(),), into=b"in/to", rules=rules))
        inside = b"in/to/top/" if source.endswith("/") else b"in/to/"  # Names are as with cp.
        chosen = [path.removeprefix(inside) for path in chosen if path + b"/" != inside]
        assert chosen == by_rsync(top, *flags, source), (source, flags)


@pytest.mark.parametrize("recursive", [False, True])
@pytest.mark.parametrize(
    ("text", "exclude"),
    [
        (b"foo/a/b/bar\r\n\r\n# a comment\r\n; too\r\n/a\r\n./b.c\r\na\rs p", ""),
        (b"foo\nlib/a\n", ""),
        (b"foo/\nfoo/a/b/bar\nfoo/a\nlib/.\n", ""),
        (b".\nfoo//a/../bar\na.d/x.o\n", ""),
        (b"link\na-\na.d\na.d/b.c\n", ""),
        (b"link/a/bar\n", ""),
        (b"foo/\nx.o\nb.c\na.d/x.o\n", "*.o"),
        (b"foo/a/bar\nlib/foo\nlib/a\n", "foo"),
        (b"", ""),
    ],
)
def test_a_list_chooses_what_rsync_chooses(top, tmp_path, monkeypatch, text, exclude, recursive):
    monkeypatch.setattr(external_sort, "_SORTED_AT_ONCE", 2)
    flags = [f"--files-from={write(tmp_path / 'list', text)}", f"--exclude={exclude}"]
    with files_from_list.kept(
        tmp_path, files_from_list.entries_in(io.BytesIO(text), "list", False)
    ) as listed:
        rules = rules_from([(b"-", exclude.encode())])
        job = SendJob(paths=(bytes(top),), listed=listed, recursive=recursive, rules=rules)
        assert by_xfer(job, bytes(tmp_path)) == by_rsync(top, *flags, *["-r"] * recursive, top)
    assert not os.listdir(tmp_path / "jobs")


def test_a_list_is_read_as_people_save_it():
    def read(text, from0=False):
        return list(files_from_list.entries_in(io.BytesIO(text), "list", from0))

    names = [b"name %d" % number for number in range(20_000)]
    assert read(b"\xef\xbb\xbf" + b"\r\n".join([*names, b" \t"])) == names
    assert read(b"a\nb\0\0c\r\0", from0=True) == [b"a\nb", b"c\r"]
    for text, cause in (("a\n".encode("utf-16"), "UTF-8"), (b"a" * 100_000, "limit")):
        with pytest.raises(UsageError, match=cause):
            read(text)


def test_a_pattern_with_many_stars_is_decided():
    for star in (b"*", b"**"):
        assert IncludeExcludeFilter([b"- " + (star + b"a") * 40 + b"b"]).takes(
            b"/" + b"a" * 250, False
        )


def test_rates_are_written_as_for_rsync():
    rates = {"0": 0, 100: 102_400, "1.5m": 1_572_864, "2MB": 2_000_000, "1KiB": 1024, "900b": 900}
    assert {text: rate_of(text) for text in rates} == rates
    for text in ("", "-1", "fast", "1Mbit", "100b"):
        with pytest.raises(UsageError):
            rate_of(text)
