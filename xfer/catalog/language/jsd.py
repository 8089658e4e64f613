"""Read a series definition (.jsd). A mistake is a `UsageError` that names its line."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from xfer.base.errors import UsageError
from xfer.catalog.language import checks, values
from xfer.catalog.language.model import NAME, SLOTTED, TYPES, Keyword, RecordLink, Segment, Series

MAX_BYTES = 1 << 20
_FIELD = re.compile(r"""\s*+(?:"([^"]*)"|'([^']*)'|(?!["'])([^\s,]*))\s*(,?)""")
_TEXTS = {tag: tag for tag in ("description", "author", "owner")}
_TEXTS |= {"seriesname": "name", "owners": "owner"}
_LISTS = {"primekeys": "prime_keys", "index": "prime_keys", "dbindex": "indexed"}
_NUMBERS = {
    "unitsize": "unit_size",
    "archive": "archive",
    "retention": "retention_days",
    "stagingretention": "staging_retention_days",
    "tapegroup": "tape_group",
}
_NOT_DAYS = re.compile(r"(?i)(h|hr|hour|w|wk|week|m|mo|mon|month|y|yr|year|decade)s?\b")
_PROTOCOLS = ("generic", "fits", "fitz", "tas", "bin", "bin.gz")


def parse(text: str, warn: Callable[[str], None] = lambda _: None) -> Series:
    if len(text) > MAX_BYTES:
        raise UsageError(f"a series definition may be {MAX_BYTES:,} bytes long")
    top: dict[str, Any] = {}
    keywords: dict[str, tuple[Keyword, bool]] = {}  # Of two keywords with one name, the last wins.
    links: dict[str, RecordLink] = {}
    segments: dict[str, Segment] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        try:
            if values.NOT_TEXT.search(line):
                raise UsageError("it holds a NUL, or is not UTF-8 text. Save the file as UTF-8")
            if not (entry := re.match(r"(\w+)\s*:(.*)", line)):
                raise UsageError(f"{line[:40]!r} does not start with a tag, such as `Keyword:`")
            tag, rest = entry[1].lower(), entry[2].strip()
            if tag == "keyword":
                key, per_segment = _keyword(_Fields(rest))
                keywords[key.name.lower()] = key, per_segment
                if not (key.link or values.is_moment(key) or values.python_format(key)):
                    warn(f"line {number}: the format {key.format!r} does not fit {key.type}")
            elif tag == "link":
                link = _link(_Fields(rest))
                links[link.name.lower()] = link
            elif tag == "data":
                segment = _segment(_Fields(rest))
                segments[segment.name.lower()] = segment
            elif tag in _TEXTS or tag in _LISTS or tag in _NUMBERS:
                top |= _setting(tag, rest)
            elif tag != "version":  # Warn, or a misspelt `PrimeKeys` would go unnoticed.
                warn(f"line {number}: the tag {entry[1]!r} is not known, and is ignored")
        except UsageError as error:
            raise UsageError(f"line {number}: {error}") from None
    if "name" not in top:
        raise UsageError("there is no line `Seriesname: NAMESPACE.NAME`")
    series = Series(**top, links=tuple(links.values()), segments=tuple(segments.values()))
    return checks.completed(series, list(keywords.values()))


class _Fields:
    """The comma-separated fields of a line. Any text after the last field is `rest`."""

    def __init__(self, text: str) -> None:
        self.left: list[str] = []
        at, has_more = 0, True
        while has_more and (match := _FIELD.match(text, at)):
            self.left.append(match[1] or match[2] or match[3] or "")
            at, has_more = match.end(), bool(match[4])
        self.rest, self._is_quote_open = text[at:], has_more

    def take(self, what: str) -> str:
        if self.left:
            return self.left.pop(0)
        if self._is_quote_open:
            raise UsageError(f"the quote before the {what} is not closed")
        hint = f". Is a comma or a quote missing before {self.rest[:20]!r}?" if self.rest else ""
        raise UsageError(f"too few fields: there is no {what}{hint}")

    def take_all(self, what: str) -> list[str]:
        taken = [self.take(what)]
        while self.left or self._is_quote_open:
            taken.append(self.take(what))
        return taken

    def name(self, what: str = "name") -> str:
        if not NAME.fullmatch(name := self.take(what)) or len(name) > 31:
            advice = "Use up to 31 letters, digits and _, with no digit first"
            raise UsageError(f"{name[:64]!r} cannot be a name. {advice}")
        return name

    def choice(self, what: str, *choices: str) -> str:
        if (word := self.take(what)).lower() not in choices:
            raise UsageError(f"{word[:64]!r} is not a {what}. Choose from: {', '.join(choices)}")
        return word.lower()

    def dims(self) -> tuple[int, ...]:
        if not 0 <= (count := _integer(self.take("number of axes"))) <= 16:
            raise UsageError("a segment has from 0 to 16 axes")
        sizes = [self.take("dimension") for _ in range(count)]
        return tuple(0 if size.upper() in ("*", "NA") else _integer(size) for size in sizes)


def _setting(tag: str, text: str) -> dict[str, Any]:
    bare = re.split(r"(?:^|\s)#", text)[0].strip()
    if tag in _TEXTS:
        is_bare = not text.startswith(("'", '"'))
        return {_TEXTS[tag]: bare if is_bare else _Fields(text).take("text").strip()}
    fields = _Fields(bare)
    if tag in _LISTS:
        if fields.rest:  # Dropping a prime key would make different records versions of one.
            raise UsageError(f"a comma is missing before {fields.rest[:40]!r}")
        return {_LISTS[tag]: tuple(filter(None, fields.left))}
    number = _integer(fields.take("number"))
    # Check what follows the number, or `2 years` would be read as two days.
    after = " ".join([*fields.left, fields.rest]).strip()
    if after[:1].isdecimal():
        raise UsageError(f"write {bare[:40]!r} without a comma or a blank")
    if tag.endswith("retention") and _NOT_DAYS.match(after):
        raise UsageError(f"write {bare[:40]!r} in days")
    return {_NUMBERS[tag]: number}


def _integer(text: str) -> int:
    if not re.fullmatch("[+-]?[0-9]{1,9}", text):
        raise UsageError(f"{text[:64]!r} is not a whole number of up to 9 digits")
    return int(text)


def _keyword(fields: _Fields) -> tuple[Keyword, bool]:
    """Parse a Keyword line. Also return whether the keyword is repeated for each segment."""
    name = fields.name()
    if name.lower().endswith("_index") and "index" in map(str.lower, fields.left[:2]):
        raise UsageError(f"{name} is generated from its slotted key. Remove the line")
    type = fields.choice("type", *TYPES, "link")
    if type == "link":
        link, target, note = fields.name("link"), fields.take("target keyword"), fields.take("note")
        return Keyword(name, type, "link", note=note, link=link, target=target), False
    scope = fields.choice("scope", "variable", "constant", *SLOTTED)
    per_segment = fields.choice("keyword's extent", "record", "segment") == "segment"
    default, format, unit, note = map(fields.take, ("default", "format", "unit", "note"))
    key = Keyword(name, type, scope, None, format, unit, note)
    return replace(key, default=values.convert(key, default)), per_segment


def _link(fields: _Fields) -> RecordLink:
    name, target = fields.name(), fields.take("target series")
    kind = fields.choice("kind of link", "static", "dynamic", "query")
    if kind != "query":
        return RecordLink(name, target, kind, fields.take("note"))
    binds, query = fields.choice("time to bind", "made", "read"), fields.take("query")
    return RecordLink(name, target, kind, fields.take("note"), binds, query)


def _segment(fields: _Fields) -> Segment:
    name, scope = fields.name(), fields.choice("scope", "variable", "vardim", "constant", "link")
    if scope == "link":
        link, target, dims = fields.name("link"), fields.take("target segment"), fields.dims()
        return Segment(name, scope, dims=dims, note=fields.take("note"), link=link, target=target)
    type, dims, unit = fields.choice("type", *TYPES), fields.dims(), fields.take("unit")
    protocol = fields.choice("protocol", *_PROTOCOLS)
    if min(dims, default=1) < 0 or (0 in dims and scope != "vardim" and protocol != "generic"):
        raise UsageError("a dimension must be above 0, unless the segment is vardim or generic")
    *extras, note = fields.take_all("note")
    if len(extras) > 3:
        raise UsageError("too many fields. Put the note in quotes")
    segment = Segment(name, scope, type, dims, unit, protocol, note)
    if len(extras) % 2:
        segment = replace(segment, compression=extras.pop(0))
    if extras:
        bzero, bscale = (float(values.parse_number(each)) for each in extras)
        segment = replace(segment, bzero=bzero, bscale=bscale)
    return segment
