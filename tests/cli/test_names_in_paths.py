"""A path that looks like a part of an event never changes which events are selected."""

import json
import shutil

from bus import signed_streams
from scenarios.network import configurations
from xfer.config.home import Home


def _share_one_batch(home, first):
    """Reseal the origin's stream as a busy node writes it, with one shipment's lines first."""
    (file,) = home.glob("log/summit+archive+mirror/summit/*.log")
    batches = list(signed_streams.batches(file.read_bytes()))
    lines = [line + b"\n" for batch in batches for line in batch.lines()]
    preface = [line for line in lines if b" shipment=" not in line]
    rest = [line for line in lines if b" shipment=" in line]
    rest.sort(key=lambda line: f" shipment={first}".encode() not in line)
    text, time = b"".join(preface + rest), lines[0][:27].decode()
    batch = signed_streams.seal(batches[0].chain, batches[0].start, text, time, Home(home).key)
    file.write_bytes(batch.text)
    shutil.rmtree(home / "index")
    shutil.rmtree(home / "log/.lengths", ignore_errors=True)


def test_f36_a_path_that_holds_another_shipments_name_is_not_deleted_on_its_receipt(site):
    archive = configurations("single-hop")["archive"]
    net = site("single-hop", mirror=archive.replace("archive", "mirror").replace("7001", "7002"))
    net.edit("summit", 'to = ["archive"]', 'to = ["archive", "mirror"]')
    net.edit("summit", '"1s"', '"0s"')
    mirror = '[peers.mirror]\nkey = "KEY OF mirror"\naddress = "127.0.0.1:7002"\n\n[[watch]]'
    net.edit("summit", "[[watch]]", mirror)
    net.put("summit/out/confirmed")
    net.start("archive", "summit")
    net.await_logged(" receipt ")
    net.stop("archive")
    name = net.events("receipt")[0]["shipment"]
    net.put(f"summit/out/{name}/unconfirmed")
    net.await_logged("/unconfirmed kind=file")
    other = net.events("file")[-1]["shipment"]
    net.stop("summit")
    _share_one_batch(net.root / "summit", first=other)

    net.start("summit")
    net.do("retire", "mirror", "--yes")
    net.await_logged(" deleted ")
    assert net.held("summit/out").keys() == {f"{name}/unconfirmed"}
    traced = json.loads(net.do("trace", name, "--json"))
    assert [story["path"] for story in traced] == ["confirmed"]
