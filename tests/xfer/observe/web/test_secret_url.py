"""Only the home's owner can read the page."""

import re
import urllib.error
import urllib.request

from scenarios.nodes import free_port


def get(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=90) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def test_f57_no_file_is_named_without_the_secret_that_status_prints(site):
    hop, port = site("single-hop"), free_port()
    hop.configure("summit", f"web = {port}\n{hop.texts['summit']}")
    hop.put("summit/out/private.fits")
    hop.start("summit")
    hop.await_logged("private.fits")
    top = f"http://127.0.0.1:{port}/"
    for path in ("", "api/status", "api/backlog", "api/trace?q=*", f"{'0' * 32}/api/status"):
        status, text = get(top + path)
        assert status == 403 and "xfer status" in text
    status, metrics = get(top + "metrics")
    assert status == 200 and "xfer_held_files" in metrics and "private" not in metrics

    url, secret = re.search(rf"({top}(\w+)/)", hop.do("status")).groups()
    assert "<title>" in get(url)[1]
    assert "private.fits" in get(url + "api/trace?q=*.fits")[1]
    assert get(f"{top}{secret[:-1]}/api/status")[0] == 403
    assert secret not in hop.said("summit") + hop.do("log") + get(url + "api/status")[1]
    holders = [
        file for file in hop.files("summit") if file.is_file() and secret in str(file.read_bytes())
    ]
    assert holders and all(file.stat().st_mode & 0o077 == 0 for file in holders)

    hop.stop("summit")
    assert secret not in hop.do("status")
    hop.start("summit")
    new_url = re.search(rf"{top}\w+/", hop.do("status"))[0]
    status, text = get(url + "api/status")
    assert status == 403 and "expired" in text
    assert get(new_url + "api/status")[0] == 200
