"""Where the nodes run: each in a network namespace of its own, or else all on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

from scenarios.disks import succeeds
from scenarios.network import Network
from scenarios.nodes import Argument, Node
from scenarios.proxy import DOWN, UP
from scenarios.soak.layout import LINKS, NODES, PORTS

# When the first process in these namespaces ends, however it does, the kernel kills the others and
# removes every mount, link and namespace that they made. No route leads out of them.
_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
_ADDRESSES = {name: f"198.18.0.{number}" for number, name in enumerate(NODES, 1)}
_SWITCH = "ip link add switch up type bridge"
_FILTER = """table bridge soak {
    set cut { type ipv4_addr . ipv4_addr; }
    counter dropped {}
    chain forward {
        type filter hook forward priority 0;
        ip saddr . ip daddr @cut counter name dropped drop;
    }
}"""


def isolate() -> bool:
    """Re-execute this program in namespaces of its own. Return whether it is running in them."""
    if _is_alone():
        return True
    trial = f'{_SWITCH} && ip link add type veth && nft "$0" && nsenter -V'
    if succeeds(*_UNSHARE, "sh", "-c", trial, _FILTER):
        os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.orig_argv[1:]])
    return False


class Namespaces:
    """A host for each node, all on one bridge, which silently drops the packets of a cut link."""

    def __init__(self, network: Network) -> None:
        assert _is_alone(), "call isolate() first"
        _run(*_SWITCH.split())
        _run("nft", _FILTER)
        for name, text in list(network.texts.items()):
            network.nodes[name] = host = _Host(network.root / name)
            host.plug_in()
            for listener, port in PORTS.items():
                text = text.replace(f"127.0.0.1:{port}", f"{_ADDRESSES[listener]}:{port}")
            network.configure(name, text)

    def cut(self, source: str, target: str) -> None:
        _run("nft", f"add element bridge soak cut {{{_ADDRESSES[source]} . {_ADDRESSES[target]}}}")

    def heal(self) -> None:
        _run("nft", "flush set bridge soak cut")

    def counts(self) -> dict[str, int]:
        listed = json.loads(_run("nft", "--json", "list counter bridge soak dropped"))
        return {"IP packets dropped": listed["nftables"][-1]["counter"]["packets"]}


class Loopback:
    """Nodes on loopback, with a proxy on each link that holds back the data while it is cut."""

    def __init__(self, network: Network) -> None:
        self._proxies = {link: network.proxy(link[0], PORTS[link[1]]) for link in LINKS}

    def cut(self, source: str, target: str) -> None:
        if (source, target) in self._proxies:
            self._proxies[source, target].hold(UP, 0)
        else:
            self._proxies[target, source].hold(DOWN, 0)

    def heal(self) -> None:
        for proxy in self._proxies.values():
            proxy.release()

    def counts(self) -> dict[str, int]:
        return {}


class _Host(Node):
    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self._namespace = home.with_suffix(".namespace")
        self._enter = ("nsenter", f"--net={self._namespace}")

    def plug_in(self) -> None:
        name = self.home.name
        self._namespace.touch()
        _run("unshare", f"--net={self._namespace}", "true")
        port = f"ip link add name {name} up master switch type veth peer name eth0 netns"
        _run(*port.split(), self._namespace)
        _run(*self._enter, "ip", "address", "add", f"{_ADDRESSES[name]}/24", "dev", "eth0")
        _run(*self._enter, "ip", "link", "set", "eth0", "up")

    def command(self, *arguments: Argument) -> list[Argument]:
        return [*self._enter, *super().command(*arguments)]


def _is_alone() -> bool:
    """Say whether this is the first process of its namespaces, and they have no routes."""
    return os.getpid() == 1 and not Path("/proc/net/route").read_text().splitlines()[1:]


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
