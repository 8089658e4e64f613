"""The page's server, as clients good and bad meet it at a real node."""

import json
import os
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from scenarios.network import Network
from scenarios.nodes import free_port
from tests.support import wait_until, write
from xfer.base.errors import BadConfig
from xfer.config import config_file
from xfer.observe.web.http_server import CONNECTIONS, HEAD_BYTES
from xfer.observe.web.secret_url import published_url

SECRETS = {}  # By port.


def exchange(port, request):
    with socket.create_connection(("127.0.0.1", port), 90) as connection:
        connection.sendall(request.encode())
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), head.decode(), body


def get(port, path, host="localhost", more=""):
    path = path if path == "/metrics" else f"/{SECRETS[port]}{path}"
    return exchange(port, f"GET {path} HTTP/1.1\r\nHost: {host}\r\n{more}\r\n")


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    root = tmp_path_factory.mktemp("web")
    with Network(root, {"solo": 'name = "solo"\n'}) as network:
        network.start()
        yield network
        assert "Traceback" not in network.said("solo")


def reload(network, web):
    before = network.said("solo").count("reloaded")
    network.configure("solo", f'name = "solo"\nweb = {web}\n')
    network.processes["solo"].send_signal(signal.SIGHUP)
    wait_until(lambda: network.said("solo").count("reloaded") > before)
    if url := published_url(network.root / "solo"):
        SECRETS[web] = url.split("/")[-2]


@pytest.fixture
def port(network):
    reload(network, port := free_port())
    return port


def test_the_page_is_off_until_configured_and_its_libraries_unread(net):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    with net.summit.start("run", env=env) as node:
        said = ""
        while " is running" not in said:
            said += (line := node.stderr.readline())
            assert line, said
        node.kill()
    assert "xfer.observe.web.service" in said
    assert not [word for word in ("prometheus", "web.server", "the page is") if word in said]


def test_a_reload_moves_the_page_turns_it_off_and_outlives_a_taken_port(network, port):
    assert f"the page is on 127.0.0.1:{port}. " in network.said("solo")
    assert get(port, "/")[0] == 200
    with socket.create_server(("127.0.0.1", other := free_port())):
        reload(network, other)
    assert f"cannot serve the page on 127.0.0.1:{other}: Address already" in network.said("solo")
    reload(network, other)
    assert get(other, "/metrics")[0] == 200
    reload(network, "false")
    for closed in (port, other):
        wait_until(lambda closed=closed: not is_open(closed))


def is_open(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def test_only_gets_of_its_own_pages_by_its_own_name_are_answered(port):
    for host in ("localhost", f"LocalHost:{port}", "127.0.0.1:9", "[::1]:9"):
        status, head, _ = get(port, "/", host)
        assert status == 200 and "Content-Security-Policy: default-src 'none';" in head
    for host in ("example.org", "localhost.example.org", "127.0.0.1.example.org:80", ""):
        assert get(port, "/api/status", host)[0] == 403
    assert exchange(port, f"GET /{SECRETS[port]}/api/status HTTP/1.0\r\n\r\n")[0] == 403
    assert get(port, "/api/status", more="Host: example.org\r\n")[0] == 403
    assert get(port, "/api/trace?q=a", more="Sec-Fetch-Site: cross-site\r\n")[0] == 403
    assert get(port, "/", more="Sec-Fetch-Site: cross-site\r\n")[0] == 200
    for path in ("/../site.py", "/%2e%2e/site.py", "/secret.key", "//page.js"):
        assert get(port, path)[0] == 404
    for method in ("POST", "PUT", "DELETE"):
        assert exchange(port, f"{method} / HTTP/1.1\r\nHost: localhost\r\n\r\n")[0] == 405
    for query in ("", "%00", "a" * 4097):
        assert get(port, f"/api/trace?q={query}")[0] == 400
    assert exchange(port, "\x16\x03\x01 é\r\n\r\n")[0] == 400
    assert exchange(port, "GET /".ljust(HEAD_BYTES, "a"))[0] == 431


def test_idle_clients_shut_nobody_out_and_hold_few_descriptors(network, port):
    descriptors = Path(f"/proc/{network.processes['solo'].pid}/fd")
    before = len(os.listdir(descriptors))
    with ExitStack() as stack:
        for _ in range(2 * CONNECTIONS):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(b"GET /")
        assert get(port, "/metrics")[0] == 200
        assert len(os.listdir(descriptors)) < before + CONNECTIONS + 16


def test_a_search_that_hangs_holds_up_neither_the_node_nor_the_page(network, port):
    command = f"web.search_process\0{network.root}/solo\0".encode()

    def searches():
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "cmdline").read_bytes().endswith(command):
                    found.append(int(process.name))
        return found

    def ask():
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        connection.sendall(
            f"GET /{SECRETS[port]}/api/trace?q=a HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
        )

    def is_one_stopped():
        with suppress(OSError):  # It may end before the signal comes.
            for search in searches():
                os.kill(search, signal.SIGSTOP)
                return "T (stopped)" in Path(f"/proc/{search}/status").read_text()
            ask()
        return False

    def taken_us():
        return json.loads(get(port, "/api/status")[2])["taken_us"]

    with ExitStack() as stack:
        wait_until(is_one_stopped)
        (search,) = searches()
        for _ in range(3):
            ask()
        first = taken_us()
        wait_until(lambda: taken_us() > first)
        assert searches() == [search]
        assert get(port, "/api/trace?q=a")[0] == 503
    reload(network, "false")
    wait_until(lambda: not Path(f"/proc/{search}").exists())


def test_a_node_that_hangs_gives_no_stale_metrics(network, port):
    file = network.root / "solo/xfer.toml"
    text = file.read_text()
    file.unlink()
    os.mkfifo(file)  # Reading it hangs the cores, as a dead mount would.
    network.processes["solo"].send_signal(signal.SIGHUP)
    with file.open("w") as fifo:
        file.unlink()
        wait_until(lambda: get(port, "/metrics")[0] == 503)
        fifo.write(text)
    wait_until(lambda: get(port, "/metrics")[0] == 200)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("true", "127.0.0.1:7380"),
        ("false", "None"),
        ('"81"', "127.0.0.1:81"),
        ('"[::]:1"', "[::]:1"),
    ],
)
def test_the_page_is_on_loopback_unless_a_host_is_named(written, meant, tmp_path):
    file = write(tmp_path / "xfer.toml", f'name = "a"\nweb = {written}'.encode())
    assert str(config_file.load(file).web) == meant


@pytest.mark.parametrize("written", ['"yes"', "65536", "-1", '":80"', "{ port = 80 }"])
def test_a_mistaken_address_is_named(written, tmp_path):
    with pytest.raises(BadConfig, match=r"line 2, web: .* Write true, a port"):
        config_file.load(write(tmp_path / "xfer.toml", f'name = "a"\nweb = {written}'.encode()))
