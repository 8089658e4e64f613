import gzip
import json
import signal

import pytest

import xfer.catalog
from tests.samples import samples
from tests.shims import customise
from tests.support import wait_until, write
from tests.xfer.catalog.examples import IMG, fits, jsd, recnums
from xfer import XferError

pytestmark = pytest.mark.filterwarnings("ignore:::astropy.io.fits.file", "ignore:.*[hH]eader")

KEYS = ("DATE_OBS time", "T_OBS time", "WAVELNTH int", "EXPTIME double", "OBJECT string")
HEADERS = jsd("obs.fits", "", *KEYS, "NAXIS1 int", "SIMPLE char", more=IMG.splitlines()[-1])


def test_the_sample_files_give_their_keywords(catalog):
    directory = samples("fits")
    catalog.define(HEADERS)
    expected = {
        "aia_171_level1": {"T_OBS": "2011.02.15_00:00:35.340_TAI", "EXPTIME": "2.000191"},
        "resampled_hmi": {"WAVELNTH": "6173", "NAXIS1": "100"},
        "efz20040301.000010_s": {"DATE_OBS": "2004.03.01_00:00:42.515_TAI", "WAVELNTH": "195"},
        "efz20040301.010016_s": {"EXPTIME": "7.597000", "WAVELNTH": "171"},
        "o4sp040b0_raw": {"EXPTIME": "30.000000", "NAXIS1": "62"},
        "checksum": {"OBJECT": "NGC 1316", "NAXIS1": "30"},
        "compressed_image": {"NAXIS1": "10"},
    }
    catalog.ingest("obs.fits", [directory / f"{stem}.fits" for stem in expected])
    for record, (stem, texts) in zip(catalog.query("obs.fits"), expected.items(), strict=True):
        assert {key: record.text(key) for key in texts} == texts
        assert record.path("image").read_bytes() == (directory / f"{stem}.fits").read_bytes()
    with pytest.raises(XferError, match="DATASUM"):
        catalog.ingest("obs.fits", directory / "checksum_false.fits")


def test_a_header_is_read_as_its_writer_meant(catalog, tmp_path):
    short = 'Keyword: CAMERA, int, variable, record, 7, %d, none, "[CAMERAID] Which"'
    catalog.define(f"{HEADERS}\n{short}")
    both = {"OBJECT": "primary", "WAVELNTH": 171}
    files = [
        fits(tmp_path / "a.fits", {"DATE-OBS": "2020-01-01T12:00:00", "CAMERAID": 2}),
        fits(tmp_path / "b.fits", {"DATE-OBS": "2020-01-01T12:00:37", "TIMESYS": "TAI"}),
        fits(tmp_path / "c.fits", {"DATE-OBS": "2020-01-01", "TIME-OBS": "12:00:00"}),
        fits(tmp_path / "d.fz", {"OBJECT": "image", "EXPTIME": None}, "CompImageHDU", both),
    ]
    files.append(write(tmp_path / "e.fits.gz", gzip.compress(files[0].read_bytes())))
    unpadded = fits(tmp_path / "f", {"OBJECT": 12, "WAVELNTH": "nan"}, checksum=False)
    files.append(write(unpadded, unpadded.read_bytes()[: 2880 + 8000]))
    catalog.ingest("obs.fits", files)
    catalog.ingest("obs.fits", files[3], {"wavelnth": "94"}, hdu=0)
    a, b, c, d, e, f, g = catalog.query("obs.fits")
    assert {each.text("DATE_OBS") for each in (a, b, c, e)} == {"2020.01.01_12:00:37.000_TAI"}
    assert (a["CAMERA"], b["CAMERA"], a["SIMPLE"]) == (2, 7, 1)
    assert [d[key] for key in ("OBJECT", "WAVELNTH", "NAXIS1", "EXPTIME")] == [
        "image",
        171,
        80,
        None,
    ]
    assert (f["OBJECT"], f["WAVELNTH"], g["OBJECT"], g["WAVELNTH"]) == ("12", None, "primary", 94)
    assert d.path("image").name == "d.fz"


def test_one_unfit_file_keeps_all_out(catalog, tmp_path, monkeypatch):
    catalog.define(IMG.replace("DRMS_MISSING_VALUE", "2020.01.01"))
    cards = {"T_REC": "2020.01.01_TAI", "OBJECT": "abc"}
    good = fits(tmp_path / "good.fits", cards)
    whole = good.read_bytes()

    def made(cards, *arguments, **options):
        return fits(tmp_path / "made", cards, *arguments, **options).read_bytes()

    for content, cause in [
        (b"", "cannot be read as FITS"),
        (b"text\n" * 1000, "cannot be read as FITS"),
        (whole[:1000], "cannot be read as FITS"),
        (gzip.compress(whole)[:-3000], "cannot be read as FITS|cut short"),
        (whole[:-2880], "cut short"),
        (made(cards, checksum=False)[: 2880 + 7999], "cut short"),
        (made({}, "ImageHDU", cards)[:4000], "cut short"),
        (whole[:5000] + b"?" + whole[5001:], "DATASUM"),
        (whole.replace(b"abc", b"abd"), "CHECKSUM"),
        (made({}), "has no T_REC"),
        (made({"T_REC": 58849.5}), "not a time"),
        (made({"T_REC": "2020-01-01", "TIMESYS": "TDB"}), "TIMESYS"),
        (made(cards | {"CAMERA": 1.5}), "whole number"),
    ]:
        with pytest.raises(XferError, match=rf"bad\.fits: .*({cause})"):
            catalog.ingest("obs.img", [good, write(tmp_path / "bad.fits", content)])

    from xfer.catalog.fits import headers

    def read_and_replace(*arguments, read=headers.cards):
        found = read(*arguments)
        fits(good, cards | {"OBJECT": "newer"}, checksum=False)
        return found

    monkeypatch.setattr(headers, "cards", read_and_replace)
    with pytest.raises(XferError, match="changed while it was read"):
        catalog.ingest("obs.img", good)
    assert recnums(catalog, "obs.img[! 1=1 !]") == []
    assert not list((tmp_path / "home/units").rglob("*.fits"))


def test_a_set_is_one_transaction_and_a_delivery_is_cataloged_once(catalog, tmp_path, monkeypatch):
    from xfer.catalog.ingest_stage import Ingest
    from xfer.config.toml_tables import Table
    from xfer.sink.pipeline.step_interface import DeliveredFile, PermanentFailure

    inbox = tmp_path / "in"
    step = Ingest(Table({"series": "obs.fits"}, "", []), tmp_path / "home")

    def run(*names, shipment="summit/1"):
        paths = [name.encode() for name in names]
        step.run(
            [
                DeliveredFile("summit", shipment, inbox, p, "md5:0", p, False, p == b"n")
                for p in paths
            ]
        )

    fits(inbox / "a")
    with pytest.raises(XferError, match="no series") as failure:
        run("a")
    assert not isinstance(failure.value, PermanentFailure)  # It is retried.
    catalog.define(HEADERS)
    write(inbox / "b")
    (inbox / "link").symlink_to(fits(tmp_path / "outside"))
    for other in ("b", "link"):
        with pytest.raises(PermanentFailure):
            run("a", other)
    assert recnums(catalog, "obs.fits") == []
    fits(inbox / "b")
    run("a", "b", "n")
    (inbox / "a").unlink()
    run("a", "b", "n")
    assert len(recnums(catalog, "obs.fits")) == 2
    run("b", shipment="summit/2")
    assert len(recnums(catalog, "obs.fits")) == 3

    def replace_and_ingest(*arguments, ingest=xfer.catalog.Catalog.ingest, **options):
        (inbox / "link").rename(inbox / "b")
        ingest(*arguments, **options)

    monkeypatch.setattr(xfer.catalog.Catalog, "ingest", replace_and_ingest)
    with pytest.raises(PermanentFailure, match="no longer a regular file"):
        run("b", shipment="summit/3")
    assert len(recnums(catalog, "obs.fits")) == 3


DIE_AFTER_THE_COMMIT = """
import os
from xfer.catalog.ingest_stage import Ingest

def run_and_die(self, files, run=Ingest.run):
    run(self, files)
    os.kill(os.getpid(), 9)

Ingest.run = run_and_die
"""


def test_a_node_killed_after_the_commit_does_not_catalog_again(site, tmp_path, monkeypatch):
    monkeypatch.delenv("XFER_CATALOG", raising=False)
    net = site("single-hop")
    stage = '\n[[inbox.stages]]\nname = "ingest"\nseries = "obs.fits"\n'
    net.configure("archive", net.texts["archive"] + stage)
    net.start("summit")
    with monkeypatch.context() as patch:
        customise(tmp_path, patch, DIE_AFTER_THE_COMMIT)
        net.start("archive")
    with xfer.catalog.open(net.root / "archive") as catalog:
        catalog.define(HEADERS)
        net.put("summit/out/a.fits", fits(tmp_path / "a.fits").read_bytes())
        assert net.processes["archive"].wait() == -signal.SIGKILL
        assert recnums(catalog, "obs.fits") == [1]

        def letters():
            return [
                each["letters"] for each in json.loads(net.do("stages", "--json", at="archive"))
            ]

        assert letters() != ["c"]
        net.start("archive")
        wait_until(lambda: letters() == ["c"])
        assert recnums(catalog, "obs.fits") == [1]

        # A set that one file has kept out goes in whole, once it is sent again with that mended.
        fits(write(tmp_path / "set/b.fits").with_name("c.fits"))
        net.do("send", tmp_path / "set", "--to", "archive", "--atomic", at="summit")
        wait_until(lambda: letters() == ["c", "e", "e"])
        write(tmp_path / "set/b.fits", (tmp_path / "set/c.fits").read_bytes())
        net.do("send", tmp_path / "set", "--to", "archive", "--atomic", at="summit")
        wait_until(lambda: letters() == ["c"] * 3)
        assert recnums(catalog, "obs.fits") == [1, 2, 3]
