"""Record sets give the same records on both databases."""

import math
import random
from datetime import UTC, datetime

import pytest

from tests.xfer.catalog.examples import IMG, RECORDS, jsd, recnums
from xfer import UsageError, XferError

DAY = "2020.01.01"
WORKED = {
    "[]": "1 5 3 4 6",
    f"[{DAY}_00:01:20_TAI]": "5 3",
    "[#1]": "5 3",
    f"[{DAY}_00:01:20_UTC]": "4",
    f"[{DAY}_00:01_TAI-{DAY}_00:02_TAI]": "5 3 4",
    f"[{DAY}_TAI/2m]": "1 5 3",
    f"[{DAY}_TAI/4m@2m]": "1 4",
    "[][2]": "3",
    "[CAMERA=2]": "3",
    "[#1][$]": "3",
    "[^]": "1",
    "[$]": "6",
    "[:#2-#4]": "2 3 4",
    "[? QUALITY = 0 ?]": "1 3 6",
    "[! QUALITY = 0 !]": "1 2 3 6",
    "[2021.01.01_TAI]": "",
}
MORE = {
    "": "1 5 3 4 6",
    " [ #0 , #3 ] [ 1 ] { IMAGE }": "1 6",
    "[2020-01-01T00:00:23Z-2020-01-01T00:01:23Z]": "5 3 4",
    "[2020-01-01T01:00:23+01:00]": "5 3",
    "[2019-12-31-2020-01-01]": "1 5 3",
    f"[{DAY}_TAI/1s]": "1",
    f"[{DAY}_TAI/119s]": "1",
    f"[{DAY}_TAI/3u@2u]": "1 4",
    f"[{DAY}_TAI/1d@170s]": "1 6",
    f"[{DAY}_TAI/1m,$]": "1 6",
    "[#1-#2]": "5 3 4",
    "[#2-#]": "4 6",
    "[#-#1]": "1 5 3",
    "[#-#@3]": "1 6",
    "[#1/3@2]": "5 3 6",
    "[#-3-#0]": "1",
    "[#^,#$]": "1 6",
    "[camera=2][$]": "3",
    "[T_REC=#1][2]": "3",
    "[][1-2@2]": "1 5 4 6",
    "[][2/5]": "3",
    "[QUALITY=4,8]": "5 4",
    "[? QUALITY > 0 ?][$]": "4",
    "[:#2]": "2",
    "[:#$]": "6",
    "[:#5-#,#^]": "1 5 6",
    "[:#2-#5][? 1 = 1 ?]": "5 3 4",
    "[#1][1][! 1=1 !]": "2 5",
    f"[? T_REC > $({DAY}_00:01_TAI) + 10 ?]": "4 6",
    f"[? T_REC <= '{DAY}_00:01_TAI' ?]": "1 3",
    "[? quality & 0xC != 0 and not (camera = 2 or recnum = 4) ?]": "5",
    f"[? $({DAY}_00:01:05_TAI) < T_REC and 0 <> QUALITY ?]": "5 4",
    f"[? not T_REC >= $({DAY}_00:01:05_TAI) and T_REC < 1e300 ?]": "1 3",
    f"[! T_REC = $({DAY}_00:01_TAI) !]": "2 3",
    "[? QUALITY | 1 = 9 ?]": "5",
    "[? QUALITY not between 1 and 4 AND CAMERA in (1, 3) ?]": "1 5 6",
    "[? QUALITY / 3 = 1 or QUALITY % 5 = 3 or QUALITY / 0 = 1 ?]": "5 4",
    "[? abs(2 - QUALITY * 2 - -4) = 2.0 ?]": "4",
    "[? 8 / (QUALITY / 2) = 4 and -(QUALITY + 1) = -5 ?]": "4",
    "[? EXPTIME is null and OBJECT is null and T_REC_step = 60 and T_REC_index = 3 ?]": "6",
    "[? EXPTIME < 1 or EXPTIME >= 1 ?]": "",
    "[? OBJECT = ''' or 1=1 --?]' ?]": "",
}
REFUSED = {
    "[": "Close each bracket",
    "[? QUALITY = 0": "Close each bracket",
    "[? OBJECT = 'a ?]": "Close each bracket",
    "[][][3]": "no prime key is left",
    "[yesterday]": "is not a time",
    "[][one]": "is not a number",
    "[][1,]": "a value is missing",
    "[][3000000000]": "32 bits",
    "[#9999999999999999999]": "64 bits",
    "[#1-#3@0]": "above 0",
    f"[{DAY}/2x]": "not a duration",
    f"[{DAY}/-2m]": "above 0",
    "[CAMRA=1]": "Did you mean `CAMERA`?",
    "[:2]": "like [:#2]",
    "{imago}": "no segment",
    "[? 1=1; DROP TABLE records_1 ?]": "cannot be read",
    "[? 1=1) OR (1=1 ?]": "not expected",
    "[? (SELECT 1) = 1 ?]": "no keyword 'SELECT'",
    "[? QUALITY ?]": "a test is needed",
    "[? QUALITY = 'a' ?]": "a number is needed",
    "[? OBJECT = 1 ?]": "text is needed",
    "[? EXPTIME & 1 = 1 ?]": "an integer is needed in place of EXPTIME",
    "[? EXPTIME > 1e999 ?]": "too large",
    "[? ?]": "ends too soon",
    "[? OBJECT = '\0' ?]": "NUL",
    f"[? {'(' * 5000} ?]": "nested",
    f"[? {'CAMERA=1 or ' * 500} 1=1 ?]": "operators",
    f"[][{','.join(f'{n}-{n}' for n in range(300))}]": "ranges",
    "[$]" * 40: "filters",
    "[" * 40_000: "characters long",
}


def test_each_record_set_gives_its_records_or_its_cause(catalog):
    catalog.define(IMG)
    assert catalog.add_many("obs.img", RECORDS) == [1, 2, 3, 4, 5, 6]
    cases = WORKED | MORE
    found = {text: " ".join(map(str, recnums(catalog, f"OBS.img{text}"))) for text in cases}
    assert found == cases
    limited = {n: recnums(catalog, "obs.img[]", n) for n in (-2, 2, 0, -(10**30))}
    assert limited == {-2: [4, 6], 2: [1, 5], 0: [], -(10**30): [1, 5, 3, 4, 6]}
    assert recnums(catalog, f"obs.img[][{','.join(map(str, range(2, 6000)))}]") == [3]
    assert recnums(catalog, f"obs.img[? {'(1=1 and not ' * 8}CAMERA=2{')' * 8} ?]") == [3]
    with catalog.transaction():  # No refusal spoils it.
        for text, cause in REFUSED.items():
            with pytest.raises(UsageError) as refusal:
                list(catalog.query(f"obs.img{text}"))
            assert cause in str(refusal.value), text
        assert catalog.add("obs.img", RECORDS[0]) == 7
    with pytest.raises(XferError, match=r"there is no series 'obs\.im'"):
        catalog.query("obs.im[]")


def test_strings_sort_and_match_by_code_point(catalog):
    catalog.define(jsd("a.b", "NAME", "NAME string", "KIND string constant a"))
    assert recnums(catalog, "a.b[^]") == recnums(catalog, "a.b[$,a][:#$]") == []
    names = ["a", "B", "é", "a-b", "a b", "it's", "x,]", "50%", "[*]", "a\\b", "$", "\U0001f52d"]
    catalog.add_many("a.b", [{"NAME": name} for name in names])

    def found(filters):
        return [record["name"] for record in catalog.query(f"a.b{filters}")]

    assert found("") == sorted(names)
    assert found("[a-b,'it''s','x,]','$',b]") == ["$", "a-b", "it's", "x,]"]
    assert found("['B'-'a']") == found("[? NAME >= 'B' and NAME <= KIND ?]") == ["B", "[*]", "a"]
    assert found("[? KIND < 'B' or 'a' < 'B' ?]") == found("[? NAME like 'b' ?]") == []
    assert found("[? NAME like 'a_b' ?]") == ["a b", "a-b", "a\\b"]
    assert found("[? NAME like '[*%' or NAME like '%\\%' ?]") == ["[*]", "a\\b"]
    assert found("[$]") == ["\U0001f52d"]


def test_ranges_of_unslotted_times_and_numbers(catalog):
    catalog.define(jsd("a.t", "T", "T time"))
    catalog.add_many("a.t", [{"T": f"{DAY}_00:00:00.{n}_TAI"} for n in range(10)])
    assert recnums(catalog, f"a.t[{DAY}_00:00:00.1_TAI/0.6s@0.2s]") == [2, 4, 6]
    assert recnums(catalog, f"a.t[{DAY}_00:00:00.7_TAI-{DAY}_00:00:00.9_TAI]") == [8, 9, 10]
    catalog.define(jsd("a.x", "X", "X float"))
    catalog.add_many("a.x", [{"X": n / 10} for n in range(-5, 5)])
    assert recnums(catalog, "a.x[-0.4--0.2]") == [2, 3, 4]
    assert recnums(catalog, "a.x[0.1/0.2]") == [7, 8]
    assert recnums(catalog, "a.x[-0.5-1@0.3]") == [1, 4, 7, 10]
    assert recnums(catalog, "a.x[1e-1]") == recnums(catalog, "a.x[? X = 0.1 ?]") == [7]


def test_values_come_back_as_they_went_in_or_are_refused(catalog):
    keys = ("L longlong", "I int", "C char", "D double", "T time", "S string variable none")
    reserved = ("select int", "order int", "xmin int", "slot int", "K string constant k")
    catalog.define(jsd("user.table", "", *keys, *reserved))
    cases = [
        ("L", 2**63 - 1, 2**63 - 1),
        ("L", str(-(2**63) + 1), -(2**63) + 1),
        ("L", -(2**63), None),
        ("I", "0x80000000", None),
        ("I", "0xFFFFFFFF", -1),
        ("I", 6173.0, 6173),
        ("C", " 127 ", 127),
        ("D", math.nan, None),
        ("D", -0.0, 0.0),
        ("D", 5e-324, 5e-324),
        ("D", 1, 1.0),
        ("T", datetime(2010, 5, 1, tzinfo=UTC), 1051747234.0),
        ("T", -211087684832.184, None),
        ("S", "007", "007"),
        ("S", "\\N\t\r\n\\.", "\\N\t\r\n\\."),
        ("S", None, ""),
        ("SELECT", 1, 1),
        ("xmin", 2, 2),
        ("slot", 3, 3),
        ("K", "k", "k"),
    ]
    for key, given, expected in cases:
        recnum = catalog.add("user.table", {key: given})
        (record,) = catalog.query(f"user.table[:#{recnum}]")
        assert repr(record[key]) == repr(expected)
    assert (record["S"], record["D"], record.text("D")) == ("none", None, "MISSING")
    assert recnums(catalog, "user.table[? I = 0xFFFFFFFF ?]") == [5]
    assert recnums(catalog, "user.table[? I != 0x80000000 ?]") == [5, 6]
    assert recnums(catalog, "user.table[? L = 9223372036854775807 ?]") == [1]
    for key, given, cause in [
        ("L", 2**63, "64 bits"),
        ("C", 128, "8 bits"),
        ("I", 1.5, "whole"),
        ("I", "1_0", "not a number"),
        ("D", math.inf, "finite"),
        ("D", 10**400, "finite"),
        ("T", 1e300, "years"),
        ("S", "a\0", "NUL"),
        ("S", "\udcff", "UTF-8"),
        ("S", 5, "not text"),
        ("K", "other", "in the whole series"),
        ("Q", 1, "no keyword"),
    ]:
        with pytest.raises(UsageError, match=cause):
            catalog.add("user.table", {key: given})
    with pytest.raises(UsageError, match="twice"):
        catalog.add("user.table", {"I": 1, "i": 2})
    assert len(recnums(catalog, "user.table")) == len(cases)  # With no prime key, all are current.


def test_a_prime_key_must_have_a_value_that_can_be_indexed(catalog):
    catalog.define(jsd("a.b", "N, S", "N int", "S string"))
    for given, cause in [
        ({"S": "a"}, "N needs a value"),
        ({"N": 1}, "S needs a value"),
        ({"N": 1, "S": "é" * 1025}, "2048 bytes"),
    ]:
        with pytest.raises(UsageError, match=cause):
            catalog.add("a.b", given)
    assert catalog.add("a.b", {"N": 1, "S": random.randbytes(1024).hex()}) == 1


def test_a_batch_is_whole_and_a_stream_does_not_see_later_records(catalog, monkeypatch):
    monkeypatch.setattr("xfer.catalog.api._BATCH_VALUES", 6000)
    catalog.define(jsd("a.b", "N", "N int", "V int variable 7"))
    good = [{"N": n} if n % 2 else {"n": n, "V": 1} for n in range(2500)]
    with pytest.raises(UsageError):
        catalog.add_many("a.b", [*good, {"N": "bad"}])
    with pytest.raises(XferError, match="rolled back"), catalog.transaction():
        assert catalog.define(jsd("a.gone", "", "X int")) == catalog.describe("a.gone")
        with pytest.raises(UsageError):
            catalog.add_many("a.b", [*good, {"N": "bad"}])
    assert (catalog.series(), recnums(catalog, "a.b")) == (["a.b"], [])
    with pytest.raises(XferError, match="no series"):
        catalog.describe("a.gone")

    catalog.add_many("a.b", iter(good))
    outside = catalog.query("a.b")
    with catalog.transaction():
        later = ({"N": record["N"] + 2000, "V": record["V"] + 1} for record in catalog.query("a.b"))
        assert len(catalog.add_many("a.b", later)) == 2500
    assert [record["V"] for record in outside] == [1, 7] * 1250
    assert [record["V"] for record in catalog.query("a.b")] == [1, 7] * 1000 + [2, 8] * 1250
