"""`xfer pack`, `unpack` and `inspect`, and what other tools make of our jars."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from scenarios.nodes import Node, describe
from tests.programs import program
from tests.support import MIB, one_line, write


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "d"
    for name in (b"plain", b"caf\xe9", b"new\nline", "é".encode() * 120, b"back\\slash"):
        write(bytes(root) + b"/" + name, 10)
    write(root / "large", 20 * MIB)
    write(root / "aligned", MIB)
    os.utime(write(root / "old", 0), (-5, -5))
    (root / "link").symlink_to("plain")
    (root / "empty").mkdir()
    return root


@pytest.fixture
def xfer(net):
    def run(*arguments):
        result = net.summit.run(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
def jars(xfer, tree, tmp_path):
    meta = write(tmp_path / "META-INF/MANIFEST.MF").parent
    return [tmp_path / name for name in xfer("pack", tree, meta, "-o", "out").split()]


@pytest.mark.parametrize(
    ("output", "digest"), [("one.jar", "sha256"), ("many", "xxh3"), ("many", "md5")]
)
def test_a_tree_comes_back_identical(xfer, tree, tmp_path, output, digest):
    xfer("pack", tree, "-o", output, "--digest", digest)
    xfer("unpack", output, "--into", "back")
    assert describe(tmp_path / "back/d") == describe(tree) and os.listdir(tmp_path / "back") == [
        "d"
    ]


def test_unzip_reads_them_and_cat_rebuilds_a_large_file(jars, tree, tmp_path):
    for jar in jars:
        subprocess.run([program("unzip"), "-tq", jar], check=True)
        subprocess.run(["unzip", "-qo", jar, "d/large*", "-d", tmp_path / "x"], capture_output=True)
    rebuilt = subprocess.check_output("cat x/d/large.piece-*", shell=True, cwd=tmp_path)
    assert rebuilt == (tree / "large").read_bytes()


def test_java_reads_them(xfer, jars):
    program("jar")
    listed = "".join(subprocess.check_output(["jar", "tf", jar], text=True) for jar in jars)
    assert "d/plain\n" in listed and "d/caf%E9\n" in listed
    streamed = subprocess.check_output(["java", Path(__file__).with_name("ReadJars.java"), *jars])
    packets = json.loads(xfer("inspect", "--json", *jars))
    assert list(map(int, streamed.split())) == [e["size"] for p in packets for e in p["entries"]]


def nest(xfer, tmp_path, depth):
    name = write(tmp_path / "core", b"innermost").name
    for level in range(depth + 1):
        xfer("pack", name, "-o", name := f"{level}.jar")
    return name


def test_a_jar_inside_a_jar(xfer, tmp_path):
    outer = nest(xfer, tmp_path, 1)
    assert xfer("inspect", outer).splitlines()[-1].endswith(" core")
    xfer("unpack", outer, "--into", "back")
    assert (tmp_path / "back/0.jar").read_bytes() == (tmp_path / "0.jar").read_bytes()


def test_damage_inside_is_found_and_nesting_has_its_limit(net, xfer, tmp_path):
    assert "nested 8 deep" in one_line(net.summit.run("inspect", nest(xfer, tmp_path, 9)), 1)
    xfer("inspect", "8.jar")
    write(
        tmp_path / "bad.jar", (tmp_path / "0.jar").read_bytes().replace(b"innermost", b"innerMOST")
    )
    xfer("pack", "bad.jar", "-o", "around.jar")
    assert "in bad.jar, core does not match" in one_line(net.summit.run("inspect", "around.jar"), 1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda jar: jar.replace(b"payload", b"PAYLOAD"), "a does not match its digest"),
        (lambda jar: jar.replace(b"Mode: 6", b"Mode: 7"), "does not match its signature"),
        (lambda jar: jar[:-30], "cut short"),
        (lambda jar: b"", "not an xfer packet"),
    ],
)
def test_a_damaged_packet_gives_nothing_and_stops_no_other(net, xfer, tmp_path, damage, cause):
    xfer("pack", write(tmp_path / "a", b"payload", 0o644), "-o", "a.jar")
    xfer("pack", write(tmp_path / "b"), "-o", "b.jar")
    write(tmp_path / "a.jar", damage((tmp_path / "a.jar").read_bytes()))
    assert cause in one_line(net.summit.run("inspect", "a.jar"), 1)
    assert cause in one_line(net.summit.run("unpack", "a.jar", "b.jar", "--into", "back"), 1)
    assert os.listdir(tmp_path / "back") == ["b"]


def test_a_file_with_a_piece_missing_does_not_show(net, xfer, tmp_path):
    first, _, last = xfer("pack", write(tmp_path / "large", 20 * MIB), "-o", "out").split()
    assert "packets 1 of" in one_line(net.summit.run("unpack", first, last, "--into", "back"), 1)
    assert os.listdir(tmp_path / "back") == []


def test_a_packet_in_a_known_nodes_name_must_bear_its_key(net, tmp_path):
    Node(tmp_path / "impostor", "summit").run(
        "pack", write(tmp_path / "a"), "-o", tmp_path / "a.jar"
    )
    assert "signed by another key" in one_line(net.summit.run("unpack", "a.jar"), 1)


def test_pack_overwrites_nothing_and_names_its_limit(net, tmp_path):
    write(tmp_path / "taken.jar")
    assert "File exists" in one_line(
        net.summit.run("pack", write(tmp_path / "a"), "-o", "taken.jar"), 1
    )
    os.truncate(tmp_path / "a", 100 * MIB)
    assert "64 MiB" in one_line(net.summit.run("pack", "a", "-o", "a.jar"), 1)
