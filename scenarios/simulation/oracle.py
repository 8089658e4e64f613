"""Check xfer's promises against what producers wrote, what consumers took, and the disks.

The oracle imports nothing from xfer, and never takes a node's word that a file is safe. A state is
one content that a path has had. A file shows at a sink once it is visible in the inbox.
"""

import hashlib
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import xxhash

from scenarios.simulation.kernel import Host, Kernel
from scenarios.simulation.layout import ASSUME_CLOSED_S, INBOX, OUT, SENT, Flow
from scenarios.simulation.volume import Change, Clock, Inode

_IN, _OUT, _SENT = (f"{directory}/".encode() for directory in (INBOX, OUT, SENT))
_ASIDE = re.compile(rb"\.~\d+~$")
_ALARM = re.compile(r"(\w+) says: (?:(\w+) seems restored|.* older than the last receipt)")
_DIGESTS: dict[str, Callable[[bytes], str]] = {
    "xxh3": xxhash.xxh3_128_hexdigest,
    "sha256": lambda data: hashlib.sha256(data).hexdigest(),
    "md5": lambda data: hashlib.md5(data).hexdigest(),
}


class Broken(AssertionError):
    """A promise was not kept."""


class History:
    """Every state that one path of an origin has had, oldest first."""

    def __init__(self, flow: Flow, path: bytes) -> None:
        self.flow, self.path = flow, path
        self.states: list[bytes] = []
        self.freed: list[bytes] = []
        # For each freed state, the sink that was retired at the time.
        self.freed_without: dict[bytes, str] = {}
        # How often the consumer at each sink took each state.
        self.taken: Counter[tuple[str, bytes]] = Counter()
        # How many extra deliveries of each state are allowed.
        self.excused: Counter[bytes] = Counter()
        # The same allowance, for one sink and state.
        self.unheard: Counter[tuple[str, bytes]] = Counter()
        self.moving: bytes | None = None  # The file's state when the latest move began.
        # A state that a move has delivered, but whose original it had to keep.
        self.waiting: bytes | None = None
        self.has_moved_times = True  # Whether the latest write changed the file's times.
        self.stamped_at_offset_ns = 0  # The offset of the clock that last set the file's times.
        # The (sink, state) pairs that were lost when the sink was restored.
        self.void: set[tuple[str, bytes]] = set()
        # The pairs in `void` that the origin relied on before it could know of the restore.
        self.forgiven: set[tuple[str, bytes]] = set()
        # For each restored sink, how many states there were at the restore.
        self.states_at_restore: dict[str, int] = {}

    def number(self, content: bytes) -> int:
        return self.states.index(content) if content in self.states else -1

    def name(self, content: bytes) -> str:
        return f"{self.path.decode()} (state {self.number(content)})"


class AtomicSet:
    """The files of one atomic set, each with the state that was packed."""

    def __init__(self, members: list[tuple[History, bytes]], has_notice: bool) -> None:
        self.members = members
        self.notice = members[-1] if has_notice and members else None


class Oracle:
    """Checks safety at every change that a node makes, and says what work is still unfinished."""

    def __init__(self, flows: dict[str, Flow], hosts: dict[str, Host], kernel: Kernel) -> None:
        self._flows, self._hosts, self._kernel = flows, hosts, kernel
        self.is_racing = False  # True while a user acts between two system calls of a node.
        self.restored_sinks: set[str] = set()
        # Each of these two holds pairs of an origin and a restored sink.
        self.told: set[tuple[str, str]] = set()  # The origin has reported the restore.
        self.may_not_notice: set[tuple[str, str]] = set()
        self.histories: dict[bytes, History] = {}
        self.originals: dict[Inode, History] = {}
        self._overtaken: set[Inode] = set()
        # The state that was just renamed aside at each sink and path.
        self._set_aside: dict[tuple[str, bytes], int] = {}
        self._forgotten: set[Inode] = set()
        self._freed: set[Inode] = set()
        self._sets: list[AtomicSet] = []
        # Files that show while the rest of their set does not, each with its sink and the sets that
        # it may belong to.
        self._begun: list[tuple[str, str, list[AtomicSet]]] = []
        self.sets_shown = 0
        self.notices: dict[bytes, list[bytes]] = {}  # The paths that each notice lists.
        # Paths that need not be delivered, as no valid notice lists them in their present state.
        self.unowed: set[bytes] = set()
        self.moving: set[str] = set()  # Origins at which a move that may defer files is under way.
        self.paused: set[str] = set()  # Origins whose watch is certainly paused.
        # For each origin, the one sink that may be retired there.
        self.retired: dict[str, str] = {}
        # Stored rather than raised, since a worker would catch the exception.
        self.verdict: Broken | None = None

    # What the users did

    def histories_of(self, origin: str) -> list[History]:
        return [history for history in self.histories.values() if history.flow.origin == origin]

    def wrote(
        self, flow: Flow, path: bytes, inode: Inode, content: bytes, moves_times: bool = True
    ) -> None:
        history = self.histories.setdefault(path, History(flow, path))
        history.states.append(content)
        self.originals[inode] = history
        history.has_moved_times = moves_times
        if moves_times:
            history.stamped_at_offset_ns = self._clock_of(inode).offset_ns
        if not flow.is_watched:  # A send that finds a file changed sends that packet's files again.
            self.excuse_repeats(flow.origin, even_waiting=flow.is_atomic)  # A set is resent whole.

    def move_began(self, origin: str) -> None:
        self.moving.add(origin)
        for history in self.histories_of(origin):
            history.moving = history.states[-1]

    def move_ended(self, origin: str) -> None:
        """Note what this move delivered and kept, which no later move may deliver again."""
        flow, histories = self._flows[origin], self.histories_of(origin)
        held = [h for h in histories if all(self._holds(s, h, h.states[-1]) for s in flow.sinks)]
        if flow.is_atomic and held != histories:
            return  # The next move sends the whole set again.
        for history in held:
            if history.moving == history.states[-1]:
                history.waiting = history.moving

    def sealed(self, digests: dict[bytes, str], has_notice: bool) -> None:
        """Record an atomic set. Only its origin can say which files form it."""
        members = [
            (history, next(s for s in history.states if _DIGESTS[history.flow.digest](s) == digest))
            for history, digest in ((self.histories[path], d) for path, d in digests.items())
        ]
        self._sets.append(AtomicSet(members, has_notice))

    def was_freed(self, inode: Inode) -> bool:
        return inode in self._freed

    def orphans_at(self, origin: str) -> list[bytes]:
        """Return the files that an abandoned deletion has left under private names for good."""
        files = self._hosts[origin].volume.root.walk(b"/")
        return [p for p, inode in files if b"/.xfer-deleting-" in p and self._is_orphan(p, inode)]

    def raced(self, inode: Inode) -> None:
        """Note that a producer writes to the file's path while a node is working on it."""
        if inode.path() != _OUT + self.originals[inode].path:
            self._overtaken.add(inode)

    def took(self, sink: str, path: bytes, content: bytes) -> None:
        if history := self._check_whole(sink, path, content):
            history.taken[sink, content] += 1
            if history.flow.origin in self.moving:
                # That move may be about to compare the file, and will find it gone.
                history.moving = history.waiting = None

    def retire(self, origin: str, sink: str) -> None:
        """Note a retirement. The sink's receipts are ignored, so files in transit may repeat."""
        self.retired[origin] = sink
        self._excuse_repeats_at(sink, origin)

    @contextmanager
    def restoring(self, sink: str) -> Iterator[None]:
        """Wrap the restore of a sink's backup. No promise covers what was freed before it."""
        ours = [history for history in self.histories.values() if sink in history.flow.sinks]
        held = [(h, state) for h in ours for state in h.states if self._holds(sink, h, state)]
        yield
        self.restored_sinks.add(sink)
        self._begun = [begun for begun in self._begun if begun[0] != sink]
        for history in ours:
            history.states_at_restore[sink] = len(history.states)
        for history, state in held:
            if not self._holds(sink, history, state):
                history.void.add((sink, state))
                if state in history.freed or self._is_completed(history):
                    history.forgiven.add((sink, state))
        for origin in {history.flow.origin for history in ours}:
            # Once, because the backup may bring back what a consumer has taken.
            self._excuse_repeats_at(sink, origin)
            # And again, because the sink may have forgotten its receipt.
            self._excuse_repeats_at(sink, origin)

    def _is_completed(self, history: History) -> bool:
        """Say whether the file's notice is logged as completed, even if no reply shows yet."""
        log = self._log_of(history.flow.origin)
        return any(
            re.search(rb" completed \S+ path=%b " % re.escape(notice), log)
            for notice, listed in self.notices.items()
            if history.path in (notice, *listed)
        )

    def _completed_unaware(self, origin: str, notice: bytes, sink: str) -> bool:
        """Say whether the origin logged the notice's success before the sink's restore."""
        log = self._log_of(origin)
        completed = re.findall(rb"(\S+) \S+ completed \S+ path=%b " % re.escape(notice), log)
        doubted = re.findall(rb"(\S+) \S+ doubted sink=%b " % sink.encode(), log)
        return bool(completed and doubted and max(completed) < min(doubted))

    def forget_restores(self, origin: str) -> None:
        """Excuse an origin that has lost log from noticing or remembering a sink's restore."""
        for sink in self._flows[origin].sinks:
            self.may_not_notice.add((origin, sink))
            self.told.discard((origin, sink))

    def _excuse_repeats_at(self, sink: str, origin: str) -> None:
        for history in self.histories_of(origin):
            history.unheard.update((sink, state) for state in history.states)
            history.moving = history.waiting = None

    def excuse_repeats(self, origin: str, even_waiting: bool = True) -> None:
        """Allow every present state one more delivery, after another `send` or a loss of log."""
        for history in self.histories_of(origin):
            history.excused.update(history.states)
            if even_waiting:
                history.moving = history.waiting = None

    def excuse_private_names(self, origin: str) -> None:
        """Excuse the files under private names, which a restored origin cannot know about."""
        files = self._hosts[origin].volume.root.walk(b"/")
        self._forgotten.update(inode for path, inode in files if b"/.xfer-deleting-" in path)

    def excuse_staged(self, sink: str) -> None:
        """Allow the inbox's files one more delivery, since a crash can split a rename by link."""
        files = self._hosts[sink].volume.root.walk(b"/")
        staged = {inode.data for path, inode in files if path.startswith(_IN)}
        for history in self.histories.values():
            history.excused.update(staged.intersection(history.states))

    # Safety checks, at every change that a node makes

    def on_change(self, node: str, change: Change) -> None:
        old, new = change.paths()
        if change.inode.is_directory:
            inside = change.inode.walk(new + b"/") if old and _shows(new) else ()
            for path, inode in [pair for pair in inside if not pair[1].is_directory]:
                self._on_shown(node, path[len(_IN) :], inode, is_alone=False)
            return
        if old.startswith(_IN) and not new:
            self._check_begun()
        if change.replaced and (new.startswith((_OUT, _SENT)) or _shows(new)):
            self.fail(f"{node} overwrote {new.decode()}")
        has_left = old.startswith(_OUT) and not new.startswith(_OUT)
        if has_left and b"/.xfer-reply-" not in old and not _was_put_back(change):
            self._on_freed(change.inode)
        if _shows(old) and not new and not change.inode.links:
            self._check_superseded(node, old[len(_IN) :], change.inode.data)
        if _shows(old) and (history := self.histories.get(old[len(_IN) :])):
            self._set_aside[node, history.path] = history.number(change.inode.data)
        if _shows(new) and not _shows(old) and not _is_a_second_name(change):
            self._on_shown(node, new[len(_IN) :], change.inode)

    def check_safe(self, notice: bytes) -> None:
        """Check that a notice's files are safe, since a success lets its provider delete them."""
        for path in (notice, *self.notices[notice]):
            history = self.histories[path]
            sinks = history.flow.sinks
            self._forgive(history, *history.states)
            origin = history.flow.origin
            history.forgiven |= {
                void for void in history.void if self._completed_unaware(origin, notice, void[0])
            }
            holders = {s for s in sinks if any(self._counts(s, history, c) for c in history.states)}
            enough = history.flow.enough if history.flow.frees else [set(sinks)]
            if not _is_enough(holders, enough):
                self.fail(f"{notice.decode()} is answered, and safe at {sorted(holders)}")

    def on_said(self, text: str) -> None:
        if match := _ALARM.match(text):
            node, sink = match[1], match[2] or match[1]
            if sink not in self.restored_sinks:
                self.fail(f"a false alarm: {text}")
            elif node != sink:
                # The origin has the sink confirm the waiting files again, and resends what the sink
                # lacks.
                self.told.add((node, sink))
                self._excuse_repeats_at(sink, node)

    def after_death(self, node: str) -> None:
        """Allow for what an origin does about restored sinks when it starts again.

        It forgets a restore that it had no time to log. If it remembers, it cannot tell which
        receipts of its open shipments came before the restore, so it has the sink confirm them all
        again.
        """
        for origin, sink in sorted(self.told):
            if origin == node:
                self._excuse_repeats_at(sink, origin)
                if f" doubted sink={sink} ".encode() not in self._log_of(origin):
                    self.told.remove((origin, sink))

    def after_power_loss(self, node: str) -> None:
        for path, content in self._shown(node).items():
            self._check_whole(node, path, content)
        self._check_nothing_lost()
        self._check_begun()

    # Checks at the end of a run

    def owed_by(self, origin: str, without: str = "") -> str:
        """Describe any work that the origin has yet to do, ignoring the sink `without`."""
        flow, present = self._flows[origin], dict(self._hosts[origin].volume.root.walk(b"/"))
        for history in (h for h in self.histories.values() if h.flow is flow):
            newest = history.states[-1]
            listed = [self.histories[path] for path in self.notices.get(history.path, ())]
            # A freed file was checked when it was freed. Under a weak release rule it may skip a
            # sink, and so may its notice.
            if (
                newest in history.freed
                or history.path in self.unowed
                or any(h.freed for h in listed)
            ):
                continue
            if without and not history.has_moved_times:
                # Such a write is noticed only when the file is read again before it is freed.
                continue
            for sink in flow.sinks:
                # A watch that keeps its files leaves repairs to an audit, and the simulation runs
                # none. So does a watch that was excused from noticing the restore.
                is_unnoticed = (origin, sink) in self.may_not_notice - self.told
                is_left = flow.is_watched and (is_unnoticed or not flow.frees)
                needs_audit = (sink, newest) in history.void and is_left
                if sink != without and not (needs_audit or self._holds(sink, history, newest)):
                    return f"{history.name(newest)} has not reached {sink}"
        can_skip = flow.has_short_grace and any(without not in sinks for sinks in flow.enough)
        frees = flow.frees and (can_skip or without not in flow.sinks)
        if not frees:
            return ""
        for path, inode in present.items():
            if path.startswith(_OUT) and not (inode.is_directory or self._is_orphan(path, inode)):
                return f"{path.decode()} is not freed"
        return ""

    def unfinished(self, without: str = "") -> str:
        for origin in self._flows:
            if owed := self.owed_by(origin, without):
                return owed
        if without:
            return ""
        if unnoticed := self._unnoticed_restore():
            return unnoticed
        for node, host in self._hosts.items():
            for path, _ in host.volume.root.walk(b"/"):
                if re.match(rb"/home/queue/.*/|/in/\.xfer/.*/|/sent/.*\.xfer", path):
                    return f"{node} still keeps {path.decode()}"
        return ""

    def check_the_end(self, forgetful: set[str]) -> None:
        """Make the final checks. The logs of the `forgetful` origins may be incomplete."""
        self._check_nothing_lost()
        for history in self.histories.values():
            flow, volume = history.flow, self._hosts[history.flow.origin].volume
            moved = [inode.data for path, inode in volume.root.walk(b"/") if path.startswith(_SENT)]
            for content in history.freed:
                if flow.moves and content not in moved:
                    self.fail(f"{history.name(content)} was to be moved, and is gone")
            if flow.origin not in forgetful:
                self._check_explained(history)
        for node, host in self._hosts.items():
            for path, _ in host.volume.root.walk(b"/"):
                match = re.fullmatch(rb"/home/log/(\w+)\+[^/]*", path)
                flow_heard = self._flows.get(match[1].decode()) if match else None
                if flow_heard and node not in flow_heard.nodes:
                    self.fail(f"{node} has heard of {flow_heard.origin}, in which it has no part")

    def _unnoticed_restore(self) -> str:
        """Describe a restore that lost a confirmed file, and that its origin has not reported."""
        for history in self.histories.values():
            origin = history.flow.origin
            for sink, state in history.void:
                is_newest = state == history.states[-1] and history.path not in self.unowed
                is_owed = state in history.freed or is_newest
                is_known = (origin, sink) in self.told or (origin, sink) in self.may_not_notice
                is_relied_on = len(history.flow.enough) == 1 and is_owed
                if is_known or not is_relied_on or self._holds(sink, history, state):
                    continue
                if b" pruned " not in self._log_of(sink):  # The evidence lasts only for `keep_log`.
                    return f"{origin} has not noticed that {sink} has lost {history.name(state)}"
        return ""

    def _is_orphan(self, path: bytes, inode: Inode) -> bool:
        """Say whether a file may rightly stay in the watched directory.

        The main case is a file whose deletion was abandoned after a newer file took its name.
        """
        if inode in self._forgotten or re.search(rb"\.PAN(\.~\d+~)?$", path):
            return True
        history = self.originals.get(inode)
        if history is None:  # The file is the draft of a reply.
            return bool(self.unowed)
        if history.path in self.notices or history.path in self.unowed:
            return True
        is_held = all(self._holds(sink, history, inode.data) for sink in history.flow.sinks)
        is_stuck = not is_held or inode in self._overtaken
        return path != _OUT + history.path and inode.data != history.states[-1] and is_stuck

    def _on_freed(self, inode: Inode) -> None:
        history = self.originals[inode]
        is_in_use = inode.writers and not self._seems_closed(history, inode)
        if not history.flow.frees or is_in_use or history.path in self.notices:
            self.fail(f"{history.name(inode.data)} was freed, though it was to be kept or in use")
        if history.flow.origin in self.paused:
            self.fail(f"{history.name(inode.data)} was freed by a paused watch")
        history.freed.append(inode.data)
        self._freed.add(inode)
        # A send never frees a file without one of its sinks.
        retired = self.retired.get(history.flow.origin, "")
        history.freed_without[inode.data] = retired if history.flow.is_watched else ""
        self._forgive(history, inode.data)
        self._check_held(history, inode.data)

    def _seems_closed(self, history: History, inode: Inode) -> bool:
        """Say whether a clock jump that the origin could not know of made the file look old.

        A file whose times are old enough is freed at once. The origin can know better only if it
        read that clock before the jump, or has deferred the file since its machine booted.
        """
        host, clock = self._hosts[history.flow.origin], self._clock_of(inode)
        age_ns = self._kernel.now_ns + clock.offset_ns - inode.mtime_ns
        offsets = [offset for read, offset in self._kernel.process.clocks_read if read is clock]
        has_jumped = bool(offsets) and min(offsets) > history.stamped_at_offset_ns
        if not (history.flow.unseen and has_jumped and age_ns >= ASSUME_CLOSED_S * 10**9):
            return False
        deferral = rf" deferred .* status=\S*\b{inode.mtime_ns}\b.* boot={host.boot_id()} "
        return not re.search(deferral.encode(), self._log_of(history.flow.origin))

    def _clock_of(self, inode: Inode) -> Clock:
        return inode.volume.server_clock or self._hosts[self.originals[inode].flow.origin].clock

    def _forgive(self, history: History, *states: bytes) -> None:
        """Excuse the origin for relying on receipts for these states, unless it knows they are
        void.
        """
        for sink, state in history.void:
            if state in states and (history.flow.origin, sink) not in self.told:
                history.forgiven.add((sink, state))

    def _on_shown(self, sink: str, path: bytes, inode: Inode, is_alone: bool = True) -> None:
        history, content = self._check_whole(sink, path, inode.data), inode.data
        if history is None:
            return
        if inode.stored != content:
            self.fail(f"{history.name(content)} shows at {sink} before it is synced")
        shown = self._shown(sink)
        copies = sum(c == content and _ASIDE.sub(b"", p) == history.path for p, c in shown.items())
        allowed = 1 + history.excused[content] + history.unheard[sink, content]
        if copies + history.taken[sink, content] > allowed:
            self.fail(f"{history.name(content)} was delivered twice to {sink}")
        if content == history.waiting:
            self.fail(f"{history.name(content)} was delivered again to {sink} while it waited")
        displaced = self._set_aside.get((sink, path), 0)
        # A sink that has lost its log cannot know how new the files from before then are.
        is_known = displaced >= history.states_at_restore.get(sink, 0)
        if path == history.path and is_known and displaced > history.number(content):
            self.fail(f"at {sink}, {history.name(content)} has displaced a newer state")
        self._set_aside.pop((sink, path), None)
        if history.flow.is_atomic:
            self._on_member_shown(sink, (history, content), is_alone)

    def _on_member_shown(self, sink: str, member: tuple[History, bytes], is_alone: bool) -> None:
        name, sets = member[0].name(member[1]), [s for s in self._sets if member in s.members]
        self.sets_shown += 1
        self._begun.append((sink, name, sets))
        self._check_begun()

        def is_early(whole: AtomicSet) -> bool:
            others = (other for other in whole.members if other != member)
            return whole.notice == member and not all(self._had(sink, *o) for o in others)

        if is_alone and sets and all(map(is_early, sets)):
            self.fail(f"the notice {name} shows at {sink} before the rest of its set is safe")

    def _check_begun(self) -> None:
        """Check that the rest of each partly visible set is staged and synced at its sink."""
        begun, self._begun = self._begun, []
        for sink, name, sets in begun:
            if any(all(self._had(sink, *member) for member in s.members) for s in sets):
                continue
            self._begun.append((sink, name, sets))
            files = self._hosts[sink].volume.root.walk(b"/")
            copies = [inode.stored for path, inode in files if path.startswith(_IN)]
            if not any(
                all(
                    any(copy.startswith(content) for copy in copies)
                    or self._had(sink, history, content)
                    for history, content in whole.members
                )
                for whole in sets
            ):
                self.fail(f"{name} shows at {sink} without the rest of its set")

    def _check_whole(self, sink: str, path: bytes, content: bytes) -> History | None:
        history = self.histories.get(_ASIDE.sub(b"", path))
        if history and content in history.states and sink in history.flow.sinks:
            return history
        self.fail(f"{path.decode()} shows at {sink} with content that it never had")
        return None

    def _check_superseded(self, sink: str, path: bytes, content: bytes) -> None:
        history = self.histories[_ASIDE.sub(b"", path)]
        copies = [*self._shown(sink).values(), *(c for at, c in history.taken if at == sink)]
        if not any(copy.startswith(content) for copy in copies):
            self.fail(f"{sink} destroyed {history.name(content)}")
        self._check_nothing_lost()

    def _check_nothing_lost(self) -> None:
        for history in self.histories.values():
            for content in history.freed:
                self._check_held(history, content)

    def _check_held(self, history: History, content: bytes) -> None:
        holders = {sink for sink in history.flow.sinks if self._counts(sink, history, content)}
        if not _is_enough(holders, history.flow.enough, history.freed_without[content]):
            self.fail(
                f"{history.name(content)} is lost: it is freed, and safe at {sorted(holders)}"
            )

    def _check_explained(self, history: History) -> None:
        log = self._log_of(history.flow.origin)
        if b" pruned " in log:
            return
        for content in history.freed:
            digest = _DIGESTS[history.flow.digest](content).encode()
            if not re.search(rb" path=%b .* digest=%b " % (re.escape(history.path), digest), log):
                self.fail(f"the log does not tell of {history.name(content)}")

    def _log_of(self, node: str) -> bytes:
        files = self._hosts[node].volume.root.walk(b"/")
        return b"".join(inode.data for path, inode in files if path.endswith(b".log"))

    def _counts(self, sink: str, history: History, content: bytes) -> bool:
        return (sink, content) in history.forgiven or self._holds(sink, history, content)

    def _had(self, sink: str, history: History, content: bytes) -> bool:
        return (sink, content) in history.void or self._holds(sink, history, content)

    def _holds(self, sink: str, history: History, content: bytes) -> bool:
        """Say whether the sink would still have these bytes after a power loss, at least as a
        prefix.
        """
        directory, name = posixpath.split(_IN + history.path)
        lasting = self._hosts[sink].volume.lasting(directory)
        copies = [data for other, data in lasting.items() if _ASIDE.sub(b"", other) == name]
        copies += [data for where, data in history.taken if where == sink]
        return any(copy.startswith(content) for copy in copies)

    def _shown(self, sink: str) -> dict[bytes, bytes]:
        inbox = self._hosts[sink].volume.root.entries.get(INBOX[1:].encode())
        files = inbox.walk() if inbox else ()
        return {p: inode.data for p, inode in files if _shows(_IN + p) and not inode.is_directory}

    def fail(self, reason: str) -> None:
        self.verdict = self.verdict or Broken(reason)


def _is_enough(holders: set[str], ways: list[set[str]], retired: str = "") -> bool:
    """Say whether the holders satisfy the release rule.

    A retired sink is waived only if every way needs it, and never if it is a way's only sink.
    """
    if all(retired in way for way in ways):
        ways = [way - {retired} or way for way in ways]
    return any(way <= holders for way in ways)


def _was_put_back(change: Change) -> bool:
    """Say whether this unlink only ends a rename by link, which put the file back.

    The producer may have replaced the file since.
    """
    newest_name = change.inode.path()
    if b"/.xfer-renaming-" in change.paths()[0]:  # The last step of a rename by link.
        return change.inode.links > 0
    return newest_name.startswith(_OUT) and newest_name != change.paths()[0]


def _is_a_second_name(change: Change) -> bool:
    place = change.before[1]
    return not change.old and place is not None and _shows(place[0].path() + b"/")


def _shows(path: bytes) -> bool:
    is_private = path.startswith(_IN + b".xfer") or b"/.xfer-renaming-" in path
    return path.startswith(_IN) and not is_private
