import pytest

from tests.support import write
from tests.xfer.catalog.examples import jsd, recnums
from xfer import UsageError, XferError
from xfer.catalog import New

FILE = 'Data: {}, {}, char, 0, none, generic, ""'
DARK = jsd(
    "cal.dark", "T", "T time", "LEVEL int", "BY string", more=FILE.format("dark", "variable")
)
LINKS = """
Link: FIXED, cal.dark, static, ""
Link: MOVING, cal.dark, dynamic, ""
Link: THEN, cal.dark, query, made, "[? T <= ${T} ?]", ""
Link: NOW, cal.dark, query, read, "[? T <= ${T} ?]", ""
Link: MINE, cal.dark, query, read, "[BY=${BY}]", ""
Data: dark, link, MOVING, dark, 0, ""
""" + "\n".join(
    f'Keyword: L_{link}, link, {link}, LEVEL, ""'
    for link in ("FIXED", "MOVING", "THEN", "NOW", "MINE")
)
LEVELS = "L_FIXED, L_MOVING, L_THEN, L_NOW"


def test_each_kind_of_link_binds_when_it_should(catalog, tmp_path):
    catalog.define(jsd("obs.raw", "T", "T time", "BY string", more=LINKS))  # Before its target.
    catalog.add("obs.raw", {"T": "2019.01.01"})
    assert set(next(catalog.query("obs.raw", LEVELS)).values()) == {None}
    catalog.define(DARK)

    def dark(day, level, by="a"):
        file = write(tmp_path / "dark.bin", bytes([level]))
        catalog.add("cal.dark", {"T": day, "LEVEL": level, "BY": by}, {"dark": file})

    def levels():
        return [tuple(record.values()) for record in catalog.query("obs.raw", LEVELS)][1:]

    dark("2020.01.01_00:00:00.1", 1)
    (first,) = catalog.query("cal.dark")
    links = {"FIXED": first, "moving": "[2020.01.01_00:00:00.1]"}
    records = [New({"T": "2020.01.05"}, links=links), {"T": "2020.01.01_00:00:00.1"}]
    catalog.add_many("obs.raw", records)
    assert levels() == [(None, None, 1, 1), (1, 1, 1, 1)]
    dark("2020.01.01_00:00:00.1", 2)  # A new version.
    dark("2020.01.03", 3, by="o'][,")
    dark("2020.01.09", 4)
    assert levels() == [(None, None, 1, 2), (1, 2, 1, 3)]

    unset, _, linked = catalog.query("obs.raw")
    assert (unset.link("FIXED"), unset.path("dark")) == (None, None)
    assert [linked.link(name).recnum for name in ("FIXED", "MOVING", "NOW")] == [1, 2, 3]
    assert linked.path("dark").read_bytes() == b"\2"
    catalog.add("obs.raw", {"T": "2021.01.01", "BY": "o'][,"}, links={"FIXED": 4})
    assert dict(next(catalog.query("obs.raw[$]", "L_MINE L_FIXED"))) == {"L_MINE": 3, "L_FIXED": 4}

    for links, cause in [
        ({"FIXED": "cal.dark[]"}, "more than one record"),
        ({"MOVING": 99}, "selects no record"),
        ({"FIXED": linked}, "leads to cal.dark, not obs.raw"),
        ({"NOW": first}, "finds its own record"),
    ]:
        with pytest.raises(XferError, match=cause):
            catalog.add("obs.raw", {"T": "2022.01.01"}, links=links)
    with pytest.raises(UsageError, match="cannot be given"):
        catalog.add("obs.raw", {"T": "2022.01.01", "L_NOW": 1})
    with pytest.raises(UsageError, match="dark comes by the link MOVING"):
        catalog.add("obs.raw", {"T": "2022.01.01"}, {"dark": tmp_path / "dark.bin"})
    with pytest.raises(UsageError, match="inherited"):
        catalog.query("obs.raw[? L_NOW = 1 ?]")
    assert len(recnums(catalog, "obs.raw")) == 4


def test_inheritance_may_chain_but_not_form_a_cycle(catalog):
    def inheriting(name, target, key="X"):
        link = f'Link: L, {target}, query, read, "[$]", ""\nKeyword: X, link, L, {key}, ""'
        return jsd(name, "N", "N int", more=link)

    catalog.define(inheriting("s.a", "s.b"))
    catalog.define(inheriting("s.b", "s.c"))
    with catalog.transaction():
        for text, cause in [
            (inheriting("s.c", "s.a"), r"cycle: s\.c\.X -> s\.a\.X -> s\.b\.X -> s\.c\.X"),
            (inheriting("s.c", "s.c"), "cycle"),
            (inheriting("s.c", "s.a", "Y"), "no keyword 'Y'"),
            (inheriting("s.c", "s.a", "N").replace("[$]", "[? M = 1 ?]"), "no keyword 'M'"),
        ]:
            with pytest.raises(UsageError, match=cause):
                catalog.define(text)
        assert catalog.series() == ["s.a", "s.b"]
        catalog.define(jsd("s.c", "N", "N int", "X time constant 2020.01.01_TAI"))
    for name in catalog.series():
        catalog.add(name, {"N": 1})
    assert next(catalog.query("s.a")).text("X") == "2020.01.01_00:00:00.000_TAI"

    catalog.define(inheriting("s.own", "s.own", "N").replace("read", "made"))
    catalog.add_many("s.own", [{"N": n} for n in (10, 20, 30)])
    assert [record["X"] for record in catalog.query("s.own")] == [None, 10, 20]


def test_a_record_keeps_its_files_apart_and_shares_a_constant_one(catalog, tmp_path):
    scopes = {"one": "variable", "two": "variable", "mask": "constant"}
    more = "\n".join(["Retention: 5", *(FILE.format(*pair) for pair in scopes.items())])
    catalog.define(jsd("a.b", "N", "N int", more=more))
    files = {name: write(tmp_path / name / "same", name.encode()) for name in scopes}
    catalog.add("a.b", {"N": 1}, files)
    catalog.add_many("a.b", [{"N": 2}, {"N": 3}])
    first, second, _ = catalog.query("a.b")
    assert [first.path(name).read_text() for name in scopes] == list(scopes)
    assert (second.path("one"), second.path("mask").read_text()) == (None, "mask")
    assert second.path("mask").parent != first.path("one").parent  # Which expires sooner.
    with pytest.raises(UsageError, match="braces"):
        next(catalog.query("a.b{one}")).path("two")
    with pytest.raises(UsageError, match="not a regular file"):
        catalog.add("a.b", {"N": 4}, {"one": tmp_path})
