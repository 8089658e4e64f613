"""The real `drms` client, which is only ever pointed at the server that the test started."""

import re
import signal
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from scenarios.nodes import Node
from tests.support import write
from tests.xfer.catalog.examples import IMG, RECORDS, jsd

LINKED = """
Link: DARK, obs.dark, static, ""
Keyword: DARK_T, link, DARK, T, ""
Data: dark, link, DARK, dark, 0, ""
"""


def test_the_drms_client_lists_describes_and_queries(catalog, tmp_path, monkeypatch):
    import drms

    monkeypatch.setenv("no_proxy", "*")
    catalog.define(IMG + LINKED)
    catalog.define(
        jsd("obs.dark", "", "T time", more='Data: dark, variable, int, 0, s, generic, ""')
    )
    catalog.add("obs.dark", {"T": "2019.01.01_TAI"})
    catalog.add_many("obs.img", RECORDS[:5])
    last = RECORDS[5] | {"QUALITY": 16, "EXPTIME": 1e-9, "OBJECT": "Ångström ☉"}
    catalog.add("obs.img", last, {"image": write(tmp_path / "a.fits")}, {"DARK": 1})

    with Node(tmp_path / "home").start("catalog", "serve", "--listen", "0") as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/cgi-bin/", server.stderr.readline())[0]
            calls = {"cgi_show_series": "show_series", "cgi_jsoc_info": "jsoc_info"}
            client = drms.Client(drms.ServerConfig(name="xfer", cgi_baseurl=url, **calls))

            assert client.series() == ["obs.dark", "obs.img"]
            (row,) = client.series(r"^OBS\.(img|x).*", full=True).to_dict("records")
            assert (row["primekeys"], row["note"]) == (["T_REC", "CAMERA"], "Images, by the minute")
            info = client.info("obs.img")
            assert (client.pkeys("obs.img"), info.unitsize) == (["T_REC", "CAMERA"], 90)
            assert info.keywords.loc["T_REC", "recscope"] == "ts_eq"
            assert info.keywords.loc["DARK_T", "linkinfo"] == "DARK->T"
            assert list(info.segments.index) == ["image", "dark"]
            assert info.links.loc["DARK", "kind"] == "STATIC"

            names = "T_REC, quality, EXPTIME, OBJECT, DARK_T, NOPE, *recnum*, *size*"
            keys, segments, links = client.query(
                "obs.img[]", key=names, seg="image, dark, nope", link="DARK", n=-2, rec_index=True
            )
            assert list(keys.index) == [f"obs.img[2020.01.01_00:0{n}:00_TAI][1]" for n in (2, 3)]
            assert (keys.QUALITY.tolist(), keys["*recnum*"].tolist()) == ([4, 16], [4, 6])
            assert keys.EXPTIME.isna().tolist() == [True, False]
            assert keys.iloc[1].tolist()[2:] == [
                *(1e-9, "Ångström ☉", "2019.01.01_00:00:00.000_TAI", "Invalid KeyLink", 6, 4)
            ]
            assert segments.iloc[0].tolist() == ["NoDataDirectory", "BadSegLink", "InvalidSegName"]
            assert segments.image.iloc[1] == str(next(catalog.query("obs.img[$]")).path("image"))
            assert links.DARK.tolist() == ["Invalid_Link", "obs.dark[:#1]"]
            assert client.query("obs.dark", key="T", rec_index=True).index[0] == "obs.dark[:#1]"
            assert client.query("obs.img[2020.01.01_TAI/2m]", key="**ALL**").shape == (3, 12)
            assert client.query("obs.img[2021.01.01_TAI]", key="T_REC,QUALITY").shape == (0, 2)

            for ask, cause in [
                (lambda: client.info("obs.none"), "no series"),
                (lambda: client.query("obs.img[? 1; ?]", key="T_REC"), "cannot be read"),
                (lambda: client.series("(.*)*x"), "too complex"),
                (lambda: client.series("["), "not a regular expression"),
            ]:
                with pytest.raises(drms.DrmsQueryError, match=cause):
                    ask()
            with pytest.raises(HTTPError, match="405"):
                urlopen(Request(f"{url}jsoc_info", method="POST"))
            with pytest.raises(HTTPError, match="404") as refusal:
                urlopen(f"{url}other")
            assert b"/cgi-bin/show_series or /cgi-bin/jsoc_info" in refusal.value.read()
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.wait(), server.stderr.read()) == (0, "")


def test_a_reply_is_bounded(catalog, monkeypatch):
    from xfer.catalog import drms_server

    monkeypatch.setattr(drms_server, "MAX_VALUES", 12)
    catalog.define(IMG)
    catalog.add_many("obs.img", RECORDS)
    query = {"op": "rs_list", "ds": "obs.img", "key": "CAMERA"}
    assert b"over 4 records" in drms_server._reply(drms_server._jsoc_info, catalog, query).body
    assert (
        b'"count": 4'
        in drms_server._reply(drms_server._jsoc_info, catalog, query | {"n": "4"}).body
    )
