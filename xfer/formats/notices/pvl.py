"""Read and write as much of Parameter Value Language as a PDR uses. Every value stays text."""

import re
from collections.abc import Iterator

from bus.log_lines import harmless
from xfer.base.errors import excerpt
from xfer.formats.notices.model import BadNotice
from xfer.formats.notices.plain_lists import line_at

# None of these expressions backtracks, so parsing takes linear time.
_GAP = rb"\s*+(?>(?>/\*.*?\*/|#[^\r\n]*+)\s*+)*+"
_VALUE = (
    rb""""([^"]*+)"|'([^']*+)'"""
    rb"""|(\([^)]*+\)|\{[^}]*+\}|(?!["'({])(?>[^;\r\n/]++|/(?!\*))*+)"""
)
_STATEMENT = re.compile(rb"%b([\w^:.-]++)%b(?>=%b(?>%b)%b)?+;" % (*[_GAP] * 3, _VALUE, _GAP), re.S)
starts_with_statement = re.compile(rb"%b\w++%b=" % (_GAP, _GAP), re.S).match
_SKIP = re.compile(_GAP, re.S)
_END = re.compile(rb"(?:END%b)?\Z" % _GAP, re.S | re.I)


def statements(text: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each statement's offset, its key in upper case, and its value."""
    offset = 0
    while match := _STATEMENT.match(text, offset):
        key, quoted, single, bare = match.groups()
        key = key.upper()
        if bare is None is quoted is single and key not in (b"END", b"END_OBJECT"):
            break
        yield match.start(1), key, (quoted or single or bare or b"").strip()
        offset = match.end()
    gap = _SKIP.match(text, offset)
    assert gap
    if not _END.match(text, offset := gap.end()):
        line = text[offset : offset + 300].splitlines()[0]
        words = f"{line_at(text, offset)}: {excerpt(line)} is not of the form KEY = value;"
        is_in_comment = text.startswith(b"/*", offset)
        raise BadNotice(words, is_unfinished=is_in_comment or text.find(b";", offset) < 0)


def written(value: bytes) -> str:
    """Write the value on one line, quoting it if it needs that."""
    if re.fullmatch(rb"[\w./+-]+", value):
        return value.decode()
    return quoted(value.decode(errors="surrogateescape"))


def quoted(text: str) -> str:
    text = harmless(text)
    if '"' in text and "'" not in text:
        return f"'{text}'"
    return '"' + text.replace('"', r"\x22") + '"'  # PVL has no escapes of its own.
