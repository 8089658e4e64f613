"""A file that a notice lists is data, even if it is named like a notice."""

import hashlib
import json

import pytest

from scenarios.notices.story import pdr
from tests.cli.test_unfinished import LOCAL, held
from tests.support import wait_until

STAC = b'{"type": "Feature", "stac_version": "1.0.0", "collection": "c"}\n'


def bag(payload):
    files = {f"data/{name}": content for name, content in payload.items()}
    lines = (f"{hashlib.md5(content).hexdigest()}  {name}\n" for name, content in files.items())
    declaration = b"BagIt-Version: 1.0\nTag-File-Character-Encoding: UTF-8\n"
    return files | {"manifest-md5.txt": "".join(lines).encode(), "bagit.txt": declaration}


def under(directory, files):
    return {f"{directory}/{name}": content for name, content in files.items()}


def cnm(files):
    listed = [{"type": "data", "name": n, "uri": n, "size": len(c)} for n, c in files.items()]
    message = {"version": "1.5", "identifier": "g", "collection": "c", "submissionTime": "now"}
    return json.dumps(message | {"product": {"name": "g", "files": listed}}).encode()


def make(site, notice, wait="0s"):
    keys = f'notice = {json.dumps(notice)}\nwait = "{wait}"\nsettle'
    return site("none", summit=LOCAL.replace("settle", keys))


def put(site, files):
    for name, content in files.items():
        site.put(f"summit/out/{name}", content)


def expect_whole(site, files, notices, replies=()):
    def is_decided():
        left = site.held("summit/out").keys()
        return all({f"{name}_done", f"{name}_bad"} & left for name in notices)

    wait_until(is_decided)
    assert all((site.root / f"summit/out/{name}_done").exists() for name in notices)
    wait_until(lambda: site.held("summit/in") == files)
    left = {*(f"{name}_done" for name in notices), *replies}
    wait_until(lambda: site.held("summit/out").keys() == left)


def test_f40_listed_files_are_data_in_every_kind_of_notice(site):
    site = make(site, ["*/bagit.txt", "*.json", "*.PDR", "*.lst"])
    inner = {"a.lst": b"x\n", "x": b"x"}
    sums = "".join(f"{hashlib.md5(c).hexdigest()}  {n}\n" for n, c in inner.items()).encode()
    files = under("outer", bag(under("inner", bag({"f": b"1"})) | {"meta.json": STAC}))
    files |= under("cnm", {"g_stac.json": STAC, "z.json": cnm({"g_stac.json": STAC})})
    files |= under("pdr", {"a.json": STAC, "z.PDR": pdr({"a.json": len(STAC)}).encode()})
    files |= under("list", under("sub", inner) | {"z.lst": b"sub/a.lst\nsub/x\n"})
    files |= under("sums", inner | {"z.lst": sums})
    files |= under("ls", {"a.lst": b"z.lst\n", "z.lst": b"a.lst\nz.lst\n"})
    put(site, files)
    site.start()
    notices = ["outer/bagit.txt", "cnm/z.json", "pdr/z.PDR", "list/z.lst", "sums/z.lst", "ls/z.lst"]
    expect_whole(site, files, notices, ["cnm/z.response.json", "pdr/z.PAN"])
    assert "SUCCESS" in (site.root / "summit/out/cnm/z.response.json").read_text()


@pytest.mark.parametrize(("wait", "suffix"), [("0s", "_bad"), ("1h", "_proc")])
def test_f40_a_file_that_was_taken_for_a_notice_gets_its_name_back(site, wait, suffix):
    site = make(site, "*.json", wait)
    early = {"g_stac.json": STAC, "inner.json": cnm({"absent": b"1"})}
    site.start()
    put(site, early)
    wait_until((site.root / f"summit/out/inner.json{suffix}").exists)
    assert suffix == "_bad" or (site.root / "summit/out/g_stac.json").exists()
    put(site, {"g.json": cnm(early)})
    replies = ["g.response.json", *["inner.response.json"] * (suffix == "_bad")]
    expect_whole(site, early | {"g.json": cnm(early)}, ["g.json"], replies)


def test_f40_an_inner_bag_waits_for_the_rest_of_the_outer_one(site):
    site = make(site, "*/bagit.txt")
    files = under("outer", bag(under("inner", bag({"f": b"1"}))))
    other = under("data/other", bag({"f": b"2"}))
    put(site, {name: content for name, content in files.items() if "inner" in name} | other)
    site.start()
    wait_until((site.root / "summit/in/data/other/bagit.txt").exists)
    assert (site.root / "summit/out/outer/data/inner/bagit.txt").exists()
    put(site, {name: content for name, content in files.items() if "inner" not in name})
    expect_whole(site, files | other, ["outer/bagit.txt", "data/other/bagit.txt"])


def test_f40_a_file_stays_data_while_its_notice_is_written_waits_or_lies_rejected(site):
    site = make(site, "*.json", "1h")
    inner = {"x": b"x", "a.json": cnm({"x": b"x"})}
    outer = cnm(inner | {"late": b"l"})
    put(site, under("bad", inner | {"z.json": cnm(inner | {"x": b""})}) | under("slow", inner))
    put(site, {"other/o": b"o", "other/o.json": cnm({"o": b"o"})})
    with (site.root / "summit/out/slow/z.json").open("wb", buffering=0) as file:
        file.write(outer[:-20])
        site.start()
        wait_until((site.root / "summit/out/other/o.response.json").exists)
        file.write(outer[-20:])
    wait_until((site.root / "summit/out/slow/z.json_proc").exists)
    wait_until(lambda: held(site).get("bad") == 1)
    assert {*under("bad", inner), *under("slow", inner)} <= site.held("summit/out").keys()
    put(site, {"slow/late": b"l"})
    wait_until((site.root / "summit/in/slow/z.json").exists)
    assert site.held("summit/in/slow") == inner | {"late": b"l", "z.json": outer}
    assert not site.held("summit/in/bad")
