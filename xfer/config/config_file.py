"""Read and check `xfer.toml`. A file with any mistake is refused, and every mistake is listed."""

import datetime
import os
import re
import tomllib
from collections.abc import Callable
from itertools import count
from pathlib import Path

from bus import keys, release_rules
from bus.link.address import Address
from bus.link.rates import Timetable
from xfer.base.errors import EXPECTED, BadConfig, UsageError, show
from xfer.base.units import parse_duration, parse_size
from xfer.config import model, toml_tables
from xfer.config.directory_checks import check_directory
from xfer.config.glob_settings import blocked_patterns, patterns_of
from xfer.config.model import Config, InboxRule, Limits, Peer, Watch, check_name
from xfer.config.stage_settings import stages_of
from xfer.config.toml_tables import Table, one_of, quantity, suggestion, text, texts
from xfer.fs.paths import lies_in

# The keys that belong before any table. TOML puts one that is written later into the table above.
_TOP_KEYS = (
    "name",
    "listen",
    "spool",
    "min_free",
    "monitors",
    "keep_log",
    "web",
    "catalog",
    "storage",
)


def load(file: Path, own_key: bytes | None = None, source: str = "") -> Config:
    """Return the configuration, or raise BadConfig. A `source` is read in place of the file."""
    try:
        source = source or file.read_text("utf-8-sig")
        top = Table(tomllib.loads(source), source, [])
    except UnicodeDecodeError:
        raise BadConfig([f"{show(file)}: it is not UTF-8 text. Save it as UTF-8"]) from None
    except tomllib.TOMLDecodeError as error:
        raise BadConfig([f"{show(file)}: {error}. Correct the TOML there"]) from None
    config = _Reader(top, file.parent, own_key).config()
    if top.mistakes:
        raise BadConfig([f"{show(file)}: {mistake}" for mistake in top.mistakes])
    return config


class _Reader:
    """Builds a Config from the parsed TOML, and records each mistake on its table."""

    def __init__(self, top: Table, home: Path, own_key: bytes | None) -> None:
        self._stage_numbers = count()
        self._top, self._home, self._own_key = top, home, own_key
        if "name" not in top.values:
            top.require("name", '"summit"')
        self._name = top.take("name", lambda value: check_name(text(value)), "")
        self._peer_tables = top.named_tables("peers")
        self._inboxes: dict[str, InboxRule] = {}  # By origin, as far as the file has been read.

    def config(self) -> Config:
        top = self._top
        peers = {name: self._peer(name, table) for name, table in self._peer_tables.items()}
        self._check_peers(peers)
        watch_tables = top.listed_tables("watch")
        watches = tuple(map(self._watch, watch_tables))
        for watch, table in zip(watches, watch_tables, strict=True):
            if watch.move_to and any(lies_in(watch.move_to, other.dir) for other in watches):
                table.complain("after", "files moved there would be shipped again. Move elsewhere")
        for table in top.listed_tables("inbox"):
            self._inbox(table)
        for watch, table in zip(watches, watch_tables, strict=True):
            self._check_watch(watch, table, watches)
        config = Config(
            name=self._name,
            listen=top.take("listen", _address, None),
            peers=peers,
            watches=watches,
            inboxes=self._inboxes,
            monitors=top.take("monitors", self._peer_names, ()),
            spool_bytes=top.take("spool", _spool_size, None),
            min_free_bytes=top.take("min_free", _size, None),
            keep_log_s=top.take("keep_log", _retention, model.KEEP_LOG_S),
            limits=_limits(top.table("check")),
            web=top.take("web", _web, None),
            catalog=top.take("catalog", _catalog, ""),
            storage=top.take("storage", lambda value: self._storage(value, watches), None),
            tape_groups=self._tape_groups(top.table("tapegroups")),
            text=top.source,
        )
        top.finish()
        return config

    def _peer(self, name: str, table: Table) -> Peer:
        try:
            if check_name(name).lower() == self._name.lower():
                raise UsageError("that is this node's own name. Remove the table")
        except UsageError as error:
            table.complain("", str(error))
        table.require("key", '"what `xfer key` prints on that node"')
        key, *others = table.take("key", _keys, [b""])
        peer = Peer(
            key=key,
            address=table.take("address", _address, None),
            via=table.take("via", self._peer_names, ()),
            fallback=table.take("fallback", self._peer_names, ()),
            rate=table.take("rate", _timetable, Timetable()),
            split=table.take("split", _split, 0),
            min_priority=table.take("min_priority", _priority, 0),
            disk=table.take("disk", toml_tables.flag, False),
            second_key=b"".join(others),
        )
        table.finish(_TOP_KEYS)
        return peer

    def _check_peers(self, peers: dict[str, Peer]) -> None:
        holders = {self._own_key: "this node"}
        for name, peer in peers.items():
            table = self._peer_tables[name]
            for key in filter(None, peer.keys):
                if holders.setdefault(key, name) != name:
                    table.complain("key", f"{holders[key]} has that key. Run `xfer key` on {name}")
            reached, frontier = set[str](), {name}
            while frontier:
                frontier = {hop for n in frontier for hop in peers[n].via + peers[n].fallback}
                frontier -= reached
                reached |= frontier
            if name in reached:
                table.complain("via", f"the route to {name} leads through itself. Name a neighbour")
            has_way = peer.address or peer.via or peer.fallback or peer.disk
            is_dialled = "listen" in self._top.values or "address" in table.values
            if not (has_way or is_dialled) and self._is_destination(name):
                table.complain("", "there is no route to it. Add `address`, `via` or `disk = true`")

    def _is_destination(self, name: str) -> bool:
        """Whether a watch ships to the peer, or a route leads through it."""
        watches = self._top.values.get("watch")
        peers = self._peer_tables.values()
        users = [peer.values.get(key) for peer in peers for key in ("via", "fallback")]
        if isinstance(watches, list):
            users += [watch.get("to") for watch in watches if isinstance(watch, dict)]
        return any(name == user or (isinstance(user, list) and name in user) for user in users)

    def _watch(self, table: Table) -> Watch:
        from xfer.formats.packet import digests

        table.require("dir", '"/data/out"')
        table.require("to", '["archive"]')
        to = tuple(sorted(table.take("to", lambda v: self._some_peer_names(v, self._name), ())))
        delete_after_s, move_to = table.take("after", self._after, (None, b""))
        directory = table.take("dir", lambda value: bytes(self._directory(value)), b"?")

        def patterns(key: str) -> tuple[str, ...]:
            top, deletes = os.fsdecode(directory), delete_after_s is not None
            return table.take(key, lambda value: patterns_of(value, key, top, deletes), ())

        watch = Watch(
            dir=directory,
            to=to,
            include=patterns("include"),
            exclude=patterns("exclude"),
            growing=patterns("growing"),
            settle_s=table.take("settle", _duration, None),
            delete_after_s=delete_after_s,
            move_to=move_to,
            rule=table.take("release", lambda value: _rule(value, to), None),
            grace_s=table.take("grace", _duration, 86400.0),
            priority=table.take("priority", _priority, 5),
            newest_first=table.take("order", one_of("oldest", "newest"), "oldest") == "newest",
            algorithm=table.take("digest", lambda value: digests.named(text(value)).name, "xxh3"),
            notice=patterns("notice"),
            wait_s=table.take("wait", _duration, 0.0),
            assume_closed_s=table.take("assume_closed_after", _duration, model.ASSUME_CLOSED_S),
            skip_unfinished=table.take("skip_unfinished", toml_tables.flag, True),
            written_dir=bytes(self._as_written(table.values["dir"])) if directory != b"?" else b"",
        )
        if table.values.get("notice") == []:
            table.complain("notice", 'the list is empty. Write a pattern like "PNM_*.txt"')
        for key in ("include", "growing"):
            if watch.notice and key in table.values:
                table.complain(key, "with `notice`, the notices say what is shipped. Remove it")
        if "wait" in table.values and "notice" not in table.values:
            table.complain("wait", "it is for the files that a notice lists. Add `notice`")
        if watch.dir == bytes(self._home):
            table.complain("dir", "that is the node's home. Choose another directory")
        table.finish(_TOP_KEYS)
        return watch

    def _check_watch(self, watch: Watch, table: Table, watches: tuple[Watch, ...]) -> None:
        if watch.notice and sum(other.dir == watch.dir for other in watches) > 1:
            table.complain("notice", "another watch has that directory, and could take its files")
        # A key with a mistake has its default here, so this check could blame the wrong key.
        if not table.mistakes:
            for key, complaint in blocked_patterns(watch, watches):
                table.complain(key, complaint)
        if "storage" not in self._top.values and lies_in(watch.dir, bytes(self._home / "units")):
            table.complain("dir", "the catalog keeps its units there. Use [tapegroups] for those")
        if self._name not in watch.to:
            return
        own = self._inboxes.get(self._name)
        if own is None:
            table.complain("to", f"this node has no [[inbox]] with {self._name} in `from`. Add one")
        elif lies_in(bytes(own.dir), watch.dir) or lies_in(watch.dir, bytes(own.dir)):
            table.complain("to", "its own inbox and this directory overlap. Choose another")

    def _inbox(self, table: Table) -> None:
        table.require("dir", '"/data/in"')
        table.require("from", '["summit"]')
        template = table.take("dir", lambda v: str(self._directory(v, takes_from=True)), "?")
        conflict = table.take("conflict", one_of("keep", "replace", "refuse"), "keep")
        attributes = table.take("attributes", one_of("required", "optional"), "required")
        readers = table.take("readers", self._peer_names, ())
        stages = stages_of(table, self._stage_numbers, template)
        for origin in table.take("from", lambda v: self._some_peer_names(v, self._name), ()):
            directory = Path(template.replace("{from}", origin))
            rule = InboxRule(directory, conflict, readers, stages, attributes)
            if rule.dir == self._home:
                table.complain("dir", "that is the node's home. Choose another directory")
            sharing = [other for other in self._inboxes.values() if other.dir == directory]
            if any(other.conflict != conflict for other in sharing):
                table.complain("conflict", "that directory has another setting above. Use one")
            if any(other.attributes != attributes for other in sharing):
                table.complain("attributes", "that directory has another setting above. Use one")
            if any(other.stages != stages for other in sharing):
                table.complain("stages", "that directory has other stages above. List the same")
            if self._inboxes.setdefault(origin, rule) is not rule:
                table.complain("from", f"{origin} has an inbox above already. List it once")
        table.finish(_TOP_KEYS)

    def _storage(self, value: object, watches: tuple[Watch, ...]) -> Path:
        directory = self._directory(value)
        if any(lies_in(bytes(directory), watch.dir) for watch in watches):
            raise UsageError("a watch would ship units that are not committed. Choose another")
        return directory

    def _tape_groups(self, table: Table) -> dict[int, tuple[str, ...]]:
        groups = {}
        for key in table.values:
            if re.fullmatch("0|-?[1-9][0-9]{0,18}", key):
                groups[int(key)] = table.take(key, self._some_peer_names, ())
            elif key in _TOP_KEYS:
                table.complain(key, "this key belongs at the top of the file, before any table")
            else:
                table.complain(key, 'a tape group is a number. Write it like 1 = ["archive"]')
        return groups

    def _peer_names(self, value: object, *others: str) -> tuple[str, ...]:
        for name in texts(value):
            if name not in (*self._peer_tables, *others):
                close = suggestion(name, self._peer_tables)
                fix = close if close.endswith("?") else f"Add a table [peers.{name}] with its key"
                raise UsageError(f"{name!r} is not listed under [peers]. {fix}")
        return texts(value)

    def _some_peer_names(self, value: object, *others: str) -> tuple[str, ...]:
        if value == []:
            raise UsageError("the list is empty. Name at least one node")
        return self._peer_names(value, *others)

    def _directory(self, value: object, takes_from: bool = False) -> Path:
        check_directory(toml_tables.file_name(value), str(self._home), takes_from)
        return Path(os.path.realpath(self._as_written(value)))

    def _as_written(self, value: object) -> Path:
        return self._home / os.path.expanduser(toml_tables.file_name(value))

    def _after(self, value: object) -> tuple[float | None, bytes]:
        match value:
            case str() if text(value).lower() in ("keep", "delete"):
                return (0.0 if text(value).lower() == "delete" else None), b""
            case {"delete": delay, **others} if not others:
                return _duration(delay), b""
            case {"move": directory, **others} if not others:
                return 0.0, bytes(self._directory(directory))
        forms = '"keep", "delete", { delete = "2d" } or { move = "/data/sent" }'
        raise UsageError(f"{value!r} is not known. Write {forms}")


def _keys(value: object) -> list[bytes]:
    listed = value if isinstance(value, list) else [value]
    if len(listed) not in (1, 2):
        raise UsageError("a peer has one key, or two while it changes to a new one")
    return list(map(_key, listed))


def _key(value: object) -> bytes:
    if not re.fullmatch("[A-Za-z2-7]{52}", text(value)):
        # The message leaves out the value, in case a secret key was pasted by mistake.
        raise UsageError("that is not a public key. Paste what `xfer key` prints on that node")
    key = keys.from_text(text(value))
    keys.curve_public(key)
    return key


def _address(value: object) -> Address:
    return Address.parse(quantity(value))


def _web(value: object) -> Address | None:
    if isinstance(value, bool):
        return Address("127.0.0.1", 7380) if value else None
    try:
        return _address(f"127.0.0.1:{value}" if quantity(value).isdecimal() else value)
    except EXPECTED:
        raise UsageError(f'{value!r} is not known. Write true, a port, or "HOST:PORT"') from None


def _catalog(value: object) -> str:
    if not (isinstance(value, str) and re.match(r"(?i)postgres(ql)?(\+psycopg)?://", value)):
        # The message leaves out the value, which may hold a password.
        raise UsageError('that is not a PostgreSQL URL. Write it like "postgresql://HOST/NAME"')
    return value


def _size(value: object) -> int:
    return parse_size(quantity(value))


def _spool_size(value: object) -> int:
    return 0 if quantity(value).lower() == "memory" else _size(value)


def _duration(value: object) -> float:
    return parse_duration(quantity(value))


def _retention(value: object) -> float | None:
    if quantity(value).lower() == "forever":
        return None
    # A unit is required. A bare number means seconds elsewhere, but here the writer probably meant
    # days, and reading it as seconds would delete the history.
    if not quantity(value).strip()[-1:].isalpha() or _duration(value) < 1:
        raise UsageError(f'{value!r} is not a retention time. Write it like "90d" or "forever"')
    return _duration(value)


def _limits(table: Table) -> Limits:
    def limit(key: str, parse: Callable[[object], float]) -> float | None:
        def or_off(value: object) -> float | None:
            return None if value is False or quantity(value).lower() == "off" else parse(value)

        return table.take(key, or_off, getattr(Limits(), key))

    limits = Limits(
        disk_used=limit("disk_used", _percent),
        disk_full_in=limit("disk_full_in", _duration),
        waiting=limit("waiting", _duration),
        silent=limit("silent", _duration),
        running=table.take("running", toml_tables.flag, None),
    )
    table.finish(_TOP_KEYS)
    return limits


def _percent(value: object) -> float:
    match = re.fullmatch(r"(100|\d\d?(?:\.\d+)?) *%", quantity(value))
    if not match:
        raise UsageError(f'{value!r} is not a percentage. Write it like "90%", or "off"')
    return float(match[1])


def _split(value: object) -> int:
    if not (4 << 10) <= _size(value) <= (8 << 20):
        raise UsageError(f"{value!r} is out of range. Choose from 4KiB to 8MiB")
    return _size(value)


def _priority(value: object) -> int:
    if not re.fullmatch("[0-9]", quantity(value)):
        raise UsageError(f"{value!r} is not a priority. Choose from 0 to 9")
    return int(quantity(value))


def _rule(value: object, to: tuple[str, ...]) -> release_rules.Rule | None:
    if text(value).lower() == "all":
        return None
    rule = release_rules.parse(text(value))
    if to and (unknown := sorted(rule.names() - set(to))):
        raise UsageError(f"{unknown[0]!r} is not in `to`. {suggestion(unknown[0], to)}")
    return rule


def _timetable(value: object) -> Timetable:
    def rate(word: str) -> int | None:
        return None if word.lower() == "unlimited" else parse_size(word.removesuffix("/s"))

    whole = quantity(value)
    if ":" not in whole:
        return Timetable(((0, rate(whole)),))
    steps: dict[int, int | None] = {}
    zone: datetime.tzinfo | None = None
    for word in re.sub(r"\s*,\s*", ",", whole).split():
        if step := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d),(.+)", word):
            if steps.setdefault(int(step[1]) * 60 + int(step[2]), rate(step[3])) != rate(step[3]):
                raise UsageError(f"{step[1]}:{step[2]} has two rates. Remove one")
        elif ":" in word or zone:
            raise UsageError(f'{word!r} is not a step. Write it like "08:00,2M 18:00,unlimited"')
        else:
            zone = _zone(word)
    return Timetable(tuple(sorted(steps.items())), zone or datetime.UTC)


def _zone(name: str) -> datetime.tzinfo:
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"{name!r} is not a time zone. Name one like America/Santiago") from None
