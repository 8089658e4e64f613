"""`--include` and `--exclude`, as rsync means them. A watch has patterns of its own kind.

A rule is `+ PATTERN` or `- PATTERN`. The first that matches decides, and what none matches is sent.
"""

import re
from collections.abc import Iterable, Sequence

from xfer.errors import UsageError, show

_TOKEN = re.compile(rb"\*+|\\.?|\[[!^]?+\]?+(?:\[:\w*:\]|\\.|[^\]\\])*+\]|.", re.DOTALL)
_MEMBER = re.compile(rb"\[:(\w*):\]|(\\.|.)(?:-(\\.|.))?", re.DOTALL)
_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb"\s",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}


def rules_from(given: Iterable[tuple[bytes, bytes]]) -> tuple[bytes, ...]:
    """Each is a sign and a pattern. The pattern's own sign wins, and `!` forgets all before it."""
    rules: list[bytes] = []
    for sign, text in given:
        if text == b"!":
            rules.clear()
        elif text:
            rules.append(text if text.startswith((b"+ ", b"- ")) else sign + b" " + text)
    Filter(rules)  # So that a bad one is refused before anything is sent.
    return tuple(rules)


class Filter:
    def __init__(self, rules: Sequence[bytes]) -> None:
        self._rules = [_Rule(rule) for rule in rules]

    def takes(self, path: bytes, is_directory: bool) -> bool:
        """`path` starts with a slash, which stands for the top of the transfer."""
        for rule in self._rules:
            subject = path + rule.ending if is_directory else path
            if (is_directory or not rule.wants_directory) and rule.matches(subject):
                return rule.includes
        return True


class _Rule:
    def __init__(self, rule: bytes) -> None:
        self.includes, pattern = rule.startswith(b"+"), rule[2:]
        self.wants_directory = len(pattern) > 1 and pattern.endswith(b"/")
        pattern = pattern[:-1] if self.wants_directory else pattern
        self.ending = b"/" if pattern.endswith(b"***") else b""
        if not re.search(rb"[*?[]", pattern):
            pattern = pattern.replace(b"\\", b"\\\\")
        try:
            if not pattern:
                raise ValueError("it is empty")
            whole = pattern if pattern.startswith((b"/", b"**")) else b"**/" + pattern
            self.matches = re.compile(_translate(whole), re.DOTALL).match
        except ValueError as error:
            raise UsageError(f"the pattern {show(rule[2:])} cannot match: {error}.") from None


def _translate(pattern: bytes) -> bytes:
    """Each star but the last keeps its first match, or many stars would take for ever."""
    spans = [[b""]]  # Cut at each `**`, and then at each `*`.
    for token in _TOKEN.findall(pattern):
        if token.startswith(b"**"):
            spans.append([b""])
        elif token == b"*":
            spans[-1].append(b"")
        else:
            spans[-1][-1] += _one_byte(token)
    spans[-1][-1] += rb"\Z"
    first, *rest = (head + b"".join(b"(?>[^/]*?%b)" % p for p in tail) for head, *tail in spans)
    return first + b"".join(b"(?>.*?%b)" % span for span in rest)


def _one_byte(token: bytes) -> bytes:
    if token in (b"[", b"\\"):
        raise ValueError("a [ is not closed" if token == b"[" else "it ends in a backslash")
    if not token.startswith(b"["):
        return b"[^/]" if token == b"?" else re.escape(token[-1:])
    is_negated, members = token[1] in b"!^", b""
    for member in _MEMBER.finditer(token[1 + is_negated : -1]):
        name, low, high = member.groups()
        if name is None:
            members += rb"\x%02x-\x%02x" % (low[-1], max(low[-1], (high or low)[-1]))
        elif name in _CLASSES:
            members += _CLASSES[name]
        else:
            raise ValueError(f"there is no class [:{name.decode()}:]")
    return b"(?!/)[%b%b]" % (b"^" * is_negated, members)
