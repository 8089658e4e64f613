"""The page in Chromium, at real nodes: summit > base > archive, and a mirror that is down."""

import json
import os
import signal
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium.webdriver import Keys

from bus import keys
from scenarios import network as networks
from scenarios.browser import Browser, page_of
from tests.conftest import Site
from tests.programs import program

# Each name, and how the page must show it.
HOSTILE = {
    "<img src=x onerror=alert(1)>&amp;.fits": "<img src=x onerror=alert(1)>&amp;.fits",
    "\"'><svg onload=alert(1)> #?%41+.fits": "\"'><svg onload=alert(1)> #?%41+.fits",
    "a\nb\u202egnp.fits": r"a\nb\xe2\x80\xaegnp.fits",
    os.fsdecode(b"\xff.fits"): r"\xff.fits",
    "long" * 60 + ".fits": "long" * 60 + ".fits",
}
WATCH = "out<b>'&\\\\\\\"{x}"  # As TOML has it.
SIZE = 250_000


def wait_until(condition):
    """At a slower pace than usual, since each question to the browser costs."""
    networks.wait_until(lambda: condition() or time.sleep(0.2))


@pytest.fixture
def network(tmp_path):
    texts = {
        name: f"web = 0\n{text}" for name, text in networks.configurations("two-sinks").items()
    }
    texts["summit"] = texts["summit"].replace('dir = "out"', f'dir="{WATCH}"')
    watch = json.loads(f'"{WATCH}"')
    with Site(tmp_path, texts) as network:
        for name in HOSTILE:
            network.put(f"summit/{watch}/{name}", SIZE)
        network.start("archive", "base", "summit")
        wait_until(lambda: held(status(network)) == [("waiting", ["mirror"], 5, 5 * SIZE)])
        yield network
        assert not [name for name in texts if "Traceback" in network.said(name)]


@pytest.fixture
def browser():
    program("chromium"), program("chromedriver")
    with Browser() as browser:
        browser.emulate(1200, 800)
        yield browser


def get(network, path, name="summit"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(page_of(network, name) + path, timeout=90) as response:
        return response.read().decode()


def status(network, name="summit"):
    return json.loads(get(network, "api/status", name))


def held(snapshot):
    groups = [group for watch in snapshot["watches"] for group in watch["held"]]
    return [(g["reason"], g["sinks"], g["amount"]["files"], g["amount"]["bytes"]) for g in groups]


def figures(snapshot):
    """Those that stand still, named as in the metrics."""
    found = {}
    for peer in snapshot["peers"]:
        found["peer_state", peer["name"], peer["state"]] = 1
        found["peer_sent_bytes_total", peer["name"]] = peer["sent_bytes"]
    for queue in snapshot["queues"]:
        way = queue["origin"], queue["sink"]
        found["queue_files", *way] = queue["waiting"]["files"]
        found["queue_bytes", *way] = queue["waiting"]["bytes"]
        found["queue_packets", *way] = queue["packets"]
        found["delivered_bytes", *way] = queue["delivered_bytes"]
    for reason, sinks, _, size in held(snapshot):
        found["held_bytes", reason, ",".join(sinks), snapshot["watches"][0]["dir"]] = size
    return found


def scraped(network, name):
    found = {}
    for family in text_string_to_metric_families(get(network, "metrics", name)):
        for sample in family.samples:
            assert sample.labels.pop("node") == name
            labels = [value for _, value in sorted(sample.labels.items())]
            found[sample.name.removeprefix("xfer_"), *labels] = sample.value
    return found


def fits(browser):
    return browser.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_page_at_an_origin_and_a_relay(browser, network):
    """One test, so that one network and one browser serve it however the tests are shared out."""
    terminal_page_and_metrics_agree("summit", network, browser)
    terminal_page_and_metrics_agree("base", network, browser)
    names_stay_text_and_nothing_is_loaded_from_outside(network, browser)
    the_page_follows_a_transfer_as_it_goes(network, browser)


def terminal_page_and_metrics_agree(name, network, browser):
    def agree():
        terminal = figures(json.loads(network.nodes[name].run("status", "--json").stdout))
        is_settled = terminal.get(("delivered_bytes", "summit", "archive")) == 5 * SIZE
        is_same = terminal == figures(status(network, name))
        return is_settled and is_same and terminal.items() <= scraped(network, name).items()

    wait_until(agree)
    assert scraped(network, name)["queue_bytes", "summit", "mirror"] == 5 * SIZE
    browser.get(page_of(network, name))
    wait_until(lambda: browser.texts("#queues td"))
    assert browser.texts("#queues td")[:3] == ["summit → mirror", "5", "1.3 MB"]
    assert browser.texts("#map .name") == ["summit", "base", "archive", "mirror"]
    assert browser.texts("#map .bad .name") == ["mirror"]
    states = sorted(peer["state"] for peer in status(network, name)["peers"])
    assert sorted(browser.texts("#peers .dot")) == states


def names_stay_text_and_nothing_is_loaded_from_outside(network, browser):
    browser.get(url := page_of(network, "summit"))
    field = browser.find_element("name", "q")
    field.send_keys("*.fits", Keys.ENTER)
    wait_until(lambda: browser.texts("#journey summary") and browser.texts("#held td"))
    assert sorted(browser.texts("#journey summary b")) == sorted(HOSTILE.values())
    assert browser.texts("#held td")[:3] == ["waiting for mirror", "5", "1.3 MB"]
    assert "/summit/out<b>'&" in browser.texts("#held .note")[0]
    assert not browser.texts("main img, main [onload], #held small b")
    browser.emulate(360, 700, "dark")
    wait_until(lambda: fits(browser))

    def tells_what_the_terminal_does(name):  # A new event may come between the two.
        field.clear()
        field.send_keys(name, Keys.ENTER)
        wait_until(lambda: browser.texts("#journey summary b") == [name])
        (story,) = json.loads(network.nodes["summit"].run("trace", "--json", name).stdout)
        steps = [f"{step['node']} {step['text']}" for step in story["steps"]]
        waits = [f"Waits at {wait['node']} {wait['text']}" for wait in story["waits"]]
        has_hops = {"summit → base", "base → archive"} <= set(browser.texts(".hops span"))
        return waits and has_hops and browser.texts(".steps p") == steps + waits

    wait_until(lambda: tells_what_the_terminal_does(list(HOSTILE)[1]))

    loaded = browser.evaluate("performance.getEntriesByType('resource').map(each => each.name)")
    assert loaded and all(each.startswith(url) for each in loaded)
    assert browser.get_log("browser") == []


def the_page_follows_a_transfer_as_it_goes(network, browser):
    browser.get(page_of(network, "base"))
    wait_until(lambda: browser.texts("#backlog .dot").count("mirror"))
    network.configure("base", network.texts["base"] + 'rate = "20k"\n')
    network.processes["base"].send_signal(signal.SIGHUP)
    network.await_said("base", "reloaded")
    network.start("mirror")
    wait_until(lambda: any("kB/s" in text for text in browser.texts("#map .rate")))
    assert not browser.texts("#map .bad")


def test_the_map_stays_legible_with_200_peers(browser, tmp_path):
    text = 'name = "archive"\nweb = 0\nlisten = "127.0.0.1:7001"\n'
    for number in range(200):
        key = keys.to_text(keys.SecretKey(bytes([number]) * 32).public)
        text += f'[peers.telescope-{number}]\nkey = "{key}"\n'
    with Site(tmp_path, {"archive": text}) as network:
        network.start()
        browser.get(page_of(network, "archive"))
        wait_until(lambda: len(browser.texts("#peers tbody tr")) == 200)
        assert browser.texts("#map .group .name") == ["194 more"]
        browser.emulate(360, 700)
        wait_until(lambda: browser.texts("#map .group .name") == ["198 more"] and fits(browser))
    wait_until(lambda: "The node does not answer. These figures are" in browser.texts("#pulse")[0])
