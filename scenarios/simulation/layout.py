"""Generate a network of 2 to 12 nodes from a seed, and the `xfer.toml` of each node."""

import json
from itertools import combinations
from random import Random
from typing import Literal

from msgspec import Struct, structs

OUT, INBOX, SENT = "/out", "/in", "/sent"
# The weight of each size.
_SIZES = {2: 16, 3: 24, 4: 22, 5: 14, 6: 8, 7: 5, 8: 4, 9: 2, 10: 2, 11: 1, 12: 2}

ASSUME_CLOSED_S = 20
_DELAYED = {"delete": "20s"}

Table = dict[str, object]
Unseen = Literal["", "another user", "another machine"]


class Flow(Struct):
    """One origin's files: where they go, and what becomes of the originals."""

    origin: str
    sinks: list[str]
    is_watched: bool  # If false, somebody runs `send` again and again.
    frees: bool
    enough: list[set[str]]  # The sets of sinks that allow an original to be freed.
    digest: str
    nodes: set[str]  # Every node that takes part in the flow.
    is_atomic: bool = False
    moves: bool = False
    has_short_grace: bool = False
    waits_by_the_clock: bool = False
    unseen: Unseen = ""  # Who writes the files, if the origin cannot see that writer.


class Changes(Struct):
    """Settings that override those of one node."""

    own: Table = {}
    watch: Table = {}
    inbox: Table = {}


class Layout:
    """One seed's network: its nodes, links, routes and flows."""

    def __init__(self, random: Random, size: int) -> None:
        self._random = random
        size = size or random.choices(list(_SIZES), list(_SIZES.values()))[0]
        origins = random.randint(1, max(1, min(3, size // 3 + (size > 2))))
        sinks = random.randint(1, min(3, size - origins))
        roles = ["origin"] * origins + ["relay"] * (size - origins - sinks) + ["sink"] * sinks
        self.names = [f"{role}{number}" for number, role in enumerate(roles)]
        self.sinks, self.relays = self.names[-sinks:], self.names[origins:-sinks]
        self.wires: list[tuple[str, str]] = []  # The first of each pair dials.
        self.disks: list[tuple[str, str]] = []
        self._peers: dict[str, dict[str, Table]] = {name: {} for name in self.names}
        self._watches: dict[str, Table] = {}
        self._hops: dict[tuple[str, str], list[str]] = {}
        self.flows = {name: self._flow(name) for name in self.names[:origins]}
        for flow in self.flows.values():
            for node in (name for name in self.names if name in flow.nodes):
                flow.nodes.update(*(self._hops.get((node, sink), ()) for sink in flow.sinks))
        self._own = {name: self._settings(name) for name in self.names}

    def text_for(self, name: str, keys: dict[str, str], changes: Changes | None = None) -> str:
        own, watch, inbox = structs.astuple(changes or Changes())
        sections = [("", self._own[name] | own)]
        sections += [(f"[peers.{n}]", {"key": keys[n]} | t) for n, t in self._peers[name].items()]
        if name in self._watches:
            sections.append(("[[watch]]", self._watches[name] | self._notices(name) | watch))
        if origins := [flow.origin for flow in self.flows.values() if name in flow.sinks]:
            sections.append(("[[inbox]]", {"dir": INBOX, "from": origins} | inbox))
        elif inbox:
            sections.append(("[[inbox]]", {"dir": INBOX, "from": [*self._peers[name]]} | inbox))
        return "\n".join(
            f"{title}\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
            for title, table in sections
        )

    def make_own_sink(self, flow: Flow) -> None:
        """Have a watch deliver to its own node too, unless a release rule names its sinks."""
        if flow.is_watched and "release" not in self._watches[flow.origin]:
            flow.sinks.insert(0, flow.origin)
            flow.enough = [set(flow.sinks)]

    def change_watch(self, origin: str, settings: Table) -> None:
        self._watches[origin] |= settings

    def is_on_the_way(self, node: str) -> bool:
        return any(node in hops and node != sink for (_, sink), hops in self._hops.items())

    def _notices(self, origin: str) -> Table:
        return {"notice": ["*.lst", "*.PDR"]} if self.flows[origin].is_atomic else {}

    def _settings(self, name: str) -> Table:
        table: Table = {"name": name, "listen": f"{name}:7337"}
        if self._random.random() < 0.2:
            table["keep_log"] = self._random.choice(["16s", "2m"])
        # A relay that cannot store packets is useless beside a carried disk, since it is never
        # linked both ways at once.
        if not self.disks and (spool := self._random.choice([None, None, "memory", "60k"])):
            table["spool"] = spool
        return table

    def _flow(self, origin: str) -> Flow:
        random = self._random
        sinks = sorted(random.sample(self.sinks, random.randint(1, len(self.sinks))))
        sinks = random.choice([sinks, sorted(self.sinks)])
        digest = random.choice(["xxh3", "xxh3", "sha256", "md5"])
        is_watched, frees = random.random() < 0.75, random.random() < 0.75
        flow = Flow(origin, sinks, is_watched, frees, [set(sinks)], digest, {origin})
        for sink in sinks:
            self._peer(sink, origin)
            self._route(origin, sink)
        if is_watched:
            after = random.choice(["delete"] * 4 + [_DELAYED, {"move": SENT}])
            watch: Table = {
                "dir": OUT,
                "to": sinks,
                "exclude": ["*.tmp"],
                "settle": random.choice(["0s", "0s", "1s", "5s"]),
                "after": after if frees else "keep",
                "order": random.choice(["oldest", "newest"]),
                "digest": digest,
                "assume_closed_after": f"{ASSUME_CLOSED_S}s",
            }
            self._watches[origin] = watch
            if len(sinks) > 1 and random.random() < 0.5:
                watch["release"], flow.enough = self._rule(sinks)
                watch["grace"] = grace = random.choice(["0s", "30s", "1d"])
                flow.has_short_grace = grace != "1d"
            flow.moves = frees and after == {"move": SENT}
            flow.waits_by_the_clock = after == _DELAYED or flow.has_short_grace
        return flow

    def _rule(self, sinks: list[str]) -> tuple[str, list[set[str]]]:
        first, *others = sinks
        if len(others) > 1 and self._random.random() < 0.5:
            return f"{first} and ({' or '.join(others)})", [{first, other} for other in others]
        count = self._random.randint(1, len(others))
        return f"{count} of ({', '.join(sinks)})", list(map(set, combinations(sinks, count)))

    def _route(self, node: str, sink: str) -> None:
        if node != sink and (node, sink) not in self._hops:
            self._hops[node, sink] = self._choose_hops(node, sink)
            for hop in self._hops[node, sink]:
                self._route(hop, sink)

    def _is_direct(self, node: str, sink: str) -> bool:
        """Link a node straight to a sink, and say whether that is its only route there.

        A sink may relay only for its neighbours. Otherwise the nodes in between would need routes
        too.
        """
        self._join(node, sink)
        return self._hops.setdefault((node, sink), [sink]) == [sink]

    def _choose_hops(self, node: str, sink: str) -> list[str]:
        """Choose the next hops. They are always later in `names`, so no route is a loop."""
        random, names = self._random, self.names
        between = names[names.index(node) + 1 : names.index(sink)]
        near = [
            hop
            for hop in between
            if hop in self.relays
            or (hop in self.sinks and random.random() < 0.2 and self._is_direct(node, hop))
        ]
        choices = near[:3] if near and random.random() < 0.8 else [*near[:2], sink]
        hops = random.sample(choices, min(len(choices), random.choice([1, 1, 2])))
        for hop in hops:
            self._join(node, hop)
        peer, relays = self._peer(node, sink), [hop for hop in hops if hop != sink]
        if len(hops) > 1 and random.random() < 0.3:
            peer["fallback"] = [relays.pop()]
        if relays:
            peer["via"] = relays
            if random.random() < 0.08:  # Child packets then cross relays, and may be split again.
                peer["split"] = "6KiB"
                self._peer(sink, node)
        return hops

    def _join(self, near: str, far: str) -> None:
        if {(near, far), (far, near)} & {*self.wires, *self.disks}:
            return
        random, onward, back = self._random, self._peer(near, far), self._peer(far, near)
        kind = random.choices(["wire", "disk", "both"], [92, 5, 3])[0]
        if kind != "wire":
            onward["disk"] = back["disk"] = True
            self.disks.append((near, far))
        if kind != "disk":
            for dialler, listener in random.choice(
                [[(near, far)]] * 4 + [[(far, near)]] * 2 + [[(near, far), (far, near)]]
            ):
                self._peer(dialler, listener)["address"] = f"{listener}:7337"
                self.wires.append((dialler, listener))
            if random.random() < 0.1:
                onward["split"] = "4KiB"

    def _peer(self, node: str, other: str) -> Table:
        return self._peers[node].setdefault(other, {})


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value)
