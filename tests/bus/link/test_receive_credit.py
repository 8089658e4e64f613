"""Many senders and one receiver, joined with no sockets."""

import pytest

from bus import wire
from bus.clock import Clock
from bus.link import session
from bus.link.messages import CONTROL, Chunk, CreditRequest
from bus.link.receive_credit import LINK_BYTES, NODE_BYTES, SMALL_BYTES, ReceiveBudget, SenderCredit
from bus.link.session import Down, LinkProgress, Neighbour, PacketArrived, Transmit
from tests.bus.link.test_session import End, exchange

PACKET = memoryview(bytes(1 << 20))
FULL = 8 << 20


@pytest.fixture(autouse=True)
def no_copying(monkeypatch):
    """Packets of the real size, all in one buffer."""
    memory = memoryview(bytearray(FULL))
    monkeypatch.setattr(session.buffers, "take", lambda size: memory[:size])


class Hub:
    def __init__(self):
        self.clock, self.budget, self.links = Clock(), ReceiveBudget(), []

    def link(self, name=None):
        name = name or f"sender{len(self.links)}"
        near = End("hub", name, self.clock, Neighbour(name, self.clock, self.budget))
        far = End(name, "hub", self.clock)
        exchange(far, near)
        self.links.append((far, near))
        return far, near

    def push(self, far, near, size=FULL):
        """As much as the link will carry."""
        exchange(far, near)
        while far.session.wants_packet(size, 5):
            far.session.send_packet(b"", memoryview(bytes(size)), 5)
            exchange(far, near)

    def fill(self):
        while not self.links or self.links[-1][1].of(PacketArrived):
            self.push(*self.link())

    def held(self):
        return [(near, packet) for _, near in self.links for packet in near.of(PacketArrived)]

    def take(self, near, packet):
        near.actions[:] = [action for action in near.actions if action is not packet]
        near.session.take(packet.serial, True)

    def wait(self, seconds, links=None):
        for _ in range(int(seconds)):
            self.clock.now_s += 1
            for far, near in links or self.links:
                exchange(far, near)


def test_many_senders_hold_no_more_than_the_nodes_budget_and_each_gets_a_turn():
    hub, served = Hub(), []
    for _ in range(40):
        hub.link()
    for _ in range(3):
        for link in hub.links:
            hub.push(*link)
        held = hub.held()
        assert NODE_BYTES - 2 * FULL <= len(held) * FULL <= NODE_BYTES
        for near, packet in held:
            served.append(packet.peer)
            hub.take(near, packet)
    assert len(set(served)) == 40


def test_a_lone_sender_asks_once_and_then_never_waits():
    hub = Hub()
    far, near = hub.link()
    hub.push(far, near)
    assert len(hub.held()) == LINK_BYTES // FULL
    for _ in range(12):
        hub.take(*hub.held()[0])
        near.pass_to(far)
        far.session.send_packet(b"", memoryview(bytes(FULL)), 5)
        assert wire.decode(far.of(Transmit)[0].frames[0], Chunk).size == FULL
        exchange(far, near)


def test_a_small_packet_and_events_pass_a_packet_that_waits_in_line():
    hub = Hub()
    hub.fill()
    far, near = hub.links[-1]
    far.session.send_packet(b"urgent", PACKET[:SMALL_BYTES], 9)
    far.session.send_control(b"event")
    exchange(far, near)
    assert [packet.label for packet in near.of(PacketArrived)] == [b"urgent"]
    assert near.of(session.ControlArrived)


def test_a_sender_in_line_sees_progress_only_while_the_line_moves():
    hub = Hub()
    hub.fill()
    far, _ = hub.links[-1]
    hub.wait(2)
    assert far.of(LinkProgress)
    hub.wait(session.SILENCE_S)
    far.actions.clear()
    hub.wait(5)
    assert not far.of(LinkProgress) and not any(near.of(Down) for _, near in hub.links)


def test_packets_that_wait_for_another_link_keep_nobody_out():
    hub = Hub()
    hub.fill()
    for near, packet in hub.held():
        near.session.pass_on(packet.serial)
    hub.push(*hub.links[-1])
    assert len(hub.links[-1][1].of(PacketArrived)) == 1


def test_credit_that_is_not_used_is_given_back():
    hub = Hub()
    far, near = hub.link()
    far.session.send_packet(b"", PACKET, 5)
    exchange(far, near)
    hub.take(*hub.held()[0])
    hub.wait(2)
    hub.push(*hub.link())
    assert len(hub.held()) == LINK_BYTES // FULL


def sit_on_credit(hub, names, begins, seconds):
    """Each holds a packet's credit and sends only events, while `site` has a packet to send."""
    stallers = [hub.link(name)[1] for name in names]
    for near in stallers:
        near.session.on_frames([wire.encode(CreditRequest(FULL, 0))])
        if begins:
            near.session.on_frames([wire.encode(Chunk(5, FULL, 0, False, 1)), b"x"])
    far, near = hub.link("site")
    hub.push(far, near)
    assert not near.of(PacketArrived)
    for _ in range(seconds):
        hub.wait(1, [(far, near)])
        for staller in stallers:
            staller.session.on_frames([wire.encode(Chunk(CONTROL, 1, 0, False)), b"x"])
            staller.session.flush()
    return near, stallers


@pytest.mark.parametrize("begins", [True, False])
def test_peers_that_sit_on_credit_keep_nobody_out(begins):
    near, _ = sit_on_credit(Hub(), [None] * 23, begins, 12)
    assert near.of(PacketArrived)


@pytest.mark.parametrize("begins", [True, False])
def test_links_that_sit_on_their_peers_budget_are_cut_once_another_waits(begins):
    near, stallers = sit_on_credit(Hub(), ["site"] * 12, begins, int(session.SILENCE_S) + 2)
    assert near.of(PacketArrived) and "went unused" in stallers[0].of(Down)[0].reason


class Stream:
    """A sender that always has another packet, played straight to the budget."""

    def __init__(self, budget, name, clock):
        self.credit = SenderCredit(clock, lambda request: budget.on_request(self.account, request))
        self.budget, self.account, self.clock = (
            budget,
            budget.join(name, self.credit.on_grant),
            clock,
        )
        self.left = self.sent = 0

    def send(self, allowed, is_taken):
        budget, account = self.budget, self.account
        self.credit.repay_if_idle()
        while allowed:
            if not self.left:
                if not self.credit.covers(FULL):
                    return
                self.credit.spend(FULL)
                assert budget.begin(account, FULL)
                self.left = FULL
            step = min(allowed, self.left)
            allowed, self.left, self.sent = allowed - step, self.left - step, self.sent + step
            account.moved, self.credit.used_at_s = account.moved + step, self.clock.now_s
            if not self.left:
                budget.finish(account, FULL)
                if is_taken:
                    budget.take(account, FULL, False)


def stream(rates, node_rate=1e12, is_taken=True, seconds=120):
    """Returns the share of its rate that each got in the second half, and the most memory held."""
    budget, clock, most = ReceiveBudget(), Clock(), 0
    streams = [Stream(budget, f"s{number}", clock) for number in range(len(rates))]
    for tick in range(4 * seconds):
        clock.now_s = tick / 4
        budget.review(clock.now_s)
        fair = node_rate / max(1, sum(bool(each.left) for each in streams))
        for each, rate in zip(streams, rates, strict=True):
            each.sent *= tick != 2 * seconds
            each.send(int(min(rate, fair) / 4), is_taken)
        most = max(most, sum(each.account.held for each in streams))
    return [2 * each.sent / seconds / rate for each, rate in zip(streams, rates, strict=True)], most


@pytest.mark.parametrize("slow", [[1e5] * 24, [1e5] * 200, [1e6] * 40, [1.5e6] * 10 + [1e4] * 40])
def test_slow_links_hold_back_neither_a_fast_one_nor_each_other(slow):
    got, most = stream([*slow, 40e6])
    assert min(got) > 0.95 and most <= NODE_BYTES + len(slow) * FULL


@pytest.mark.parametrize(("node_rate", "budgets"), [(300e6, 1), (60e6, 1), (30e6, 3), (10e6, 3)])
def test_fast_links_do_not_all_pass_for_slow_at_a_node_that_is_the_bottleneck(node_rate, budgets):
    assert stream([100e6] * 200, node_rate)[1] <= budgets * NODE_BYTES


def test_slow_links_stop_when_their_packets_are_not_taken():
    assert stream([1e6] * 30, is_taken=False)[1] <= NODE_BYTES + 2 * 30 * FULL


def test_one_peer_cannot_take_all_the_budget_by_opening_links():
    hub = Hub()
    for _ in range(12):
        hub.push(*hub.link("greedy"))
    far, near = hub.link()
    hub.push(far, near)
    assert near.of(PacketArrived)


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([wire.encode(Chunk(5, SMALL_BYTES + 1, 0, True, 1)), b"x"], "no credit granted"),
        ([wire.encode(CreditRequest(0, 1))], "never granted"),
        ([wire.encode(CreditRequest(65 << 20, 0))], "malformed"),
    ],
)
def test_a_peer_that_oversteps_its_credit_loses_its_link(frames, cause):
    _, near = Hub().link()
    near.session.on_frames(frames)
    assert cause in near.of(Down)[0].reason


@pytest.mark.parametrize(("pause_s", "kept"), [(0, range(8, 20)), (600, range(9, 21))])
def test_what_is_kept_of_cut_packets_is_bounded_and_the_idle_go_first(pause_s, kept):
    hub = Hub()
    for number in [*range(2, 22), 1]:
        hub.clock.now_s += pause_s * (number == 1)
        _, near = hub.link()
        near.session.on_frames([wire.encode(CreditRequest(FULL, 0))])
        near.session.on_frames([wire.encode(Chunk(5, FULL, 0, False, 1, b"p")), bytes(number)])
        near.session.end("cut")
    neighbours = [near.neighbour for _, near in hub.links]
    session.trim_partials(neighbours, hub.clock.now_s)
    assert [place for place, each in enumerate(neighbours) if each.partial] == list(kept)
