import re

import pytest
from msgspec.structs import replace

from tests.samples import samples
from tests.xfer.catalog.examples import IMG, jsd, recnums
from xfer import UsageError, XferError
from xfer.catalog.language.jsd import parse
from xfer.catalog.language.slots import slots_of

# Each file's series, prime keys, and counts of Keyword, Link and Data lines.
ACCEPTED = """\
testslotkey1 su_arta.TestSlotkeys1 OBST 5 0 0
testslotkey9 su_arta.TestSlotkeys9 OBST 4 0 0
testslotkey12 su_arta.TestSlotkeys12 OBST 5 0 0
testslotkey13 su_arta.TestSlotkeys13 OBST 5 0 0
testbigseriesname su_arta.TestReallyBigBigBigBigBigBigBigBigBigSeriesname OBST 4 0 0
testformatchk1 su_arta.testformatchk1 OBST 28 0 0
testbin su_arta.testbin T_REC 70 0 1
testslice su_arta.vw_V_lev18 T_REC 70 0 1
testfits_int su_arta.testfits_int T_REC 100 0 1
export jsoc.export RequestID 12 0 1
export_user jsoc.export_user Requestor 6 0 0
images drms.images - 0 0 1
noaa_ar drms.NOAA_ar Date,Region 10 0 0
su_production.flatfield_rel su_production.flatfield_rel CAMERA,T_START,HMI_SEQ_ID_FOCUS 15 3 4
su_production.flatfield_fid su_production.flatfield_fid CAMERA,DAY,FID 15 0 1
aia.lev0 aia.lev0 FSN 107 0 3
hmi.lev0 hmi.lev0 FSN 80 0 1
aia.lev0_60d aia.lev0_60d FSN 77 0 1
hmi.tlm hmi.tlm filename 1 0 1
iris.lev1_prelim01 iris.lev1_prelim01 T_OBS,FSN 247 0 3
sdo.fds sdo.fds OBS_DATE,FDS_PRODUCT_COMP,DATA_FORMAT,FILE_VERSION 8 0 1
scholl_limbfit_ann su_scholl.limbfit_ann T_OBS,CAMERA,FSN 36 0 1
hmi.MHDcorona_daily hmi.MHDcorona_daily T_REC 55 0 8
"""
REFUSED = {
    "testslotkey2": "line 17: OBST_index",
    "testslotkey3": "line 17: OBST_index",
    "testslotkey6": "line 18: OBST_index",
    "dsds": "Unitsize",
}


def test_every_sample_gives_its_result(catalog):
    directory, rows = samples("jsd"), [line.split() for line in ACCEPTED.splitlines()]
    assert {file.stem for file in directory.iterdir()} == {row[0] for row in rows} | set(REFUSED)
    for stem, name, primes, keywords, links, segments in rows:
        file = directory / f"{stem}.jsd"
        series = catalog.create(file)
        assert replace(series, created="", creator="", id=0) == parse(file.read_text())
        found = series.name, ",".join(series.prime_keys) or "-", series.links, series.segments
        assert (*found[:2], *map(len, found[2:])) == (name, primes, int(links), int(segments))
        declared = re.findall(r"(?im)^\s*keyword:\s*(\w+)", file.read_text())
        assert len(declared) == int(keywords)
        made = {re.sub("_000$", "", key.name.lower()) for key in series.keywords}
        assert made >= {each.lower() for each in declared}

        by_type = {"time": "2020.01.01", "string": "a"}
        given = {key: by_type.get(series.keyword(key).type, 1) for key in series.prime_keys}
        catalog.add(name, given)
        (record,) = catalog.query(name + "".join(f"[{value}]" for value in given.values()))
        assert len([record.text(key) for key in record]) == len(series.keywords)
    for stem, cause in REFUSED.items():
        with pytest.raises(UsageError, match=cause):
            catalog.create(directory / f"{stem}.jsd")
    assert len(catalog.series()) == len(rows)

    def step(name, key):
        series = catalog.describe(name)
        return slots_of(series, series.keyword(key)).step

    assert step("sdo.fds", "OBS_DATE") == 86400
    assert step("su_arta.TestSlotkeys9", "OBST") == 96 * 60
    assert catalog.describe("su_arta.vw_V_lev18").segments[0].compression == "compress Rice 96,96,1"
    assert catalog.describe("hmi.MHDcorona_daily").keyword("BUNIT_007").type == "string"
    assert catalog.describe("hmi.tlm").owner == "production"


def test_a_definition_is_stored_whole_and_only_once(catalog):
    series = catalog.define(IMG)
    assert replace(series, created="", creator="", id=0) == parse(IMG)
    assert re.fullmatch(r"\d{4}-.*Z", series.created) and "@" in series.creator
    assert series.retention_days is None  # Or its files would be freed at once.
    with catalog.transaction():
        with pytest.raises(XferError, match="exists already"):
            catalog.define(IMG.replace("obs.img", "OBS.IMG"))
        longest = [f"{'n' * 31}.{'a' * 30}{end}" for end in "12"]
        for name in longest:
            catalog.define(jsd(name, "", f"{'K' * 31} int", more=f"DBIndex: {'k' * 31}"))
    assert catalog.series() == [*longest, "obs.img"]


def test_the_widest_series_holds_a_full_record(catalog):
    names = [f"K{n}" for n in range(325)]
    catalog.define(jsd("a.wide", "", *(f"{name} string" for name in names)))
    catalog.add("a.wide", dict.fromkeys(names, "x" * 23))
    assert recnums(catalog, "a.wide[? K324 like 'x%' ?]") == [1]


@pytest.mark.parametrize(
    ("scope", "more", "expected"),
    [
        ("ts_eq", [], [-1, 0, 0, 1]),
        ("ts_slot", [], [-1, -1, 0, 0]),
        ("ts_slot", ["T_round int constant 60"], [-1, 0, 0, 1]),
        ("ts_eq", ["T_step int constant 1", "T_unit string constant mins"], [-1, 0, 0, 1]),
        ("ts_eq", ["T_step string constant 1m"], [-1, 0, 0, 1]),
    ],
)
def test_times_fall_into_their_slots(scope, more, expected):
    constants = "T_epoch string constant MDI_EPOCH", "T_step float constant 60"
    series = parse(jsd("a.b", "T", f"T time {scope}", *constants, *more))
    offsets = [504921600 + offset for offset in (-31, -30, 29, 30)]
    assert slots_of(series, series.keyword("T")).indexes(offsets) == expected


def test_a_decimal_on_the_edge_of_a_slot_is_in_it():
    constants = "T_epoch time constant MDI_EPOCH", "T_step float constant 0.1"
    series = parse(jsd("a.b", "T", "T time ts_slot", *constants))
    moments = [504921600 + n / 10 for n in range(50)]
    assert slots_of(series, series.keyword("T")).indexes(moments) == list(range(50))
    series = parse(jsd("a.b", "X", "X int slot", "X_base int constant 11", "X_step int constant 2"))
    assert slots_of(series, series.keyword("X")).indexes([9, 10, 11, 12]) == [-1, 0, 0, 1]


@pytest.mark.parametrize(
    "saved",
    [
        IMG.replace("\n", "\r\n"),
        IMG.replace("\n", "\r"),
        "\ufeff" + IMG.rstrip(),
        IMG.replace("\n", "  # a remark, with 'quotes\n\n  \n\t"),
        IMG.replace(", ", "\t,\t").replace("Images\t,\t", "Images, "),
        IMG.replace('"', "'").replace("Keyword:", "KEYWORD :").replace("int, var", "INT, VAR"),
        IMG.replace('"Images, by the minute"', "Images, by the minute"),
        IMG.replace("PrimeKeys: T_REC, CAMERA", "Index: t_rec,camera,") + "Version: 2\nColour: red",
        "\n".join([*IMG.splitlines()[5:], *IMG.splitlines()[:5]]),
    ],
    ids=range(9),
)
def test_a_definition_as_people_save_it(saved):
    assert parse(saved) == parse(IMG)


MISTAKES = [
    ("Seriesname: obs.img", "", "no line `Seriesname"),
    ("obs.img", "img", "NAMESPACE.NAME"),
    ("obs.img", "obs." + "a" * 60, "63"),
    ("Unitsize: 90", "Unitsize 90", "line 3: .* tag"),
    ("Unitsize: 90", "Unitsize: 0", "at least 1"),
    ("Unitsize: 90", "Retention: 10,000", "without a comma"),
    ("Unitsize: 90", "Retention: 10 000", "or a blank"),
    ("Unitsize: 90", "Retention: 2 Years", "in days"),
    ("Unitsize: 90", "StagingRetention: 6, months", "in days"),
    ("Unitsize: 90", "Retention: -1", "negative"),
    ("Unitsize: 90", "Archive: 2", "1, 0 or -1"),
    ("T_REC, CAMERA", "T_REC CAMERA", "a comma is missing"),
    ("T_REC, CAMERA", "T_REC, LENS", "PrimeKeys names 'LENS'"),
    ("T_REC, CAMERA", "CAMERA", "must be among the PrimeKeys"),
    ("T_REC, CAMERA", "T_REC, T_REC_step", "cannot be constant"),
    ("DBIndex: QUALITY", "DBIndex: Q", "DBIndex names 'Q'"),
    ('%d, none, ""', "%d, none", "line 9: too few fields"),
    ('"When"', '"When', "quote .* not closed"),
    ('"The image"', '"The image', "quote .* not closed"),
    ("CAMERA, int", "CAMERA, integer", "not a type"),
    ("ts_eq", "carr", "not a scope"),
    ("record, 1,", "record, one,", "CAMERA: 'one' is not a number"),
    ("OBJECT,", "2OBJECT,", "cannot be a name"),
    ("OBJECT,", "recnum,", "every record has"),
    ("OBJECT,", "t_rec_INDEX,", "generated"),
    ("T_REC_step,", "STEP,", "needs the constant T_REC_step"),
    ("double, constant", "double, variable", "must be constant"),
    ("record, 60", "record, 0", "above 0"),
    ("vardim", "variable", "dimension"),
    ("DBIndex: QUALITY", 'Keyword: X, link, DARK, X, ""', "no link 'DARK'"),
    ("DBIndex: QUALITY", 'Link: L, a.b, query, read, "[${NO}]", ""', "no keyword 'NO'"),
    ("DBIndex: QUALITY", 'Link: L, a.b, query, read, "[$", ""', "Close each"),
    ("Images", "\udce9", "UTF-8"),
    ("Unitsize: 90", jsd("a.b", "", *(f"K{n} int" for n in range(976))), "975 numbers"),
]


def test_each_mistake_is_named():
    for old, new, cause in MISTAKES:
        assert old in IMG
        with pytest.raises(UsageError, match=cause):
            pytest.fail(f"accepted: {new}", parse(IMG.replace(old, new, 1)))


def test_a_format_that_does_not_fit_is_only_a_warning():
    from xfer.catalog.language.values import text

    warnings = []
    formats = ["%s", "%d%d", "%*d", "%999999999d", "%%x%lld%%", "0x%08x", "%+03hd"]
    lines = [f'Keyword: K{n}, int, variable, record, 0, {f}, s, ""' for n, f in enumerate(formats)]
    series = parse("\n".join(["Seriesname: a.b", *lines]), warnings.append)
    assert len(warnings) == 4
    assert [text(key, -2) for key in series.keywords] == ["-2"] * 4 + ["%x-2%", "0xfffffffe", "-02"]
