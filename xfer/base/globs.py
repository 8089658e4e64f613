"""Translate globs into regular expressions. No other module does.

There are two dialects. `send` reads a pattern as rsync does. Watches, stages, `trace`, `audit` and
`fetch` share the other, in which a wildcard also matches slashes and a backslash is an ordinary
character.

A star never backtracks past the first match of what follows it, so no pattern takes exponential
time.
"""

import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache

Matcher = Callable[[bytes], object]

# These are compiled when first used, since most commands have no patterns.
_RSYNC_TOKEN = r"(?s)\*+|\\.?|\[[!^]?+\]?+(?>\[:\w*:\]|\\.|[^\]\\])*+\]|."
_RSYNC_MEMBER = r"(?s)\[:(\w*):\]|(\\.|.)(?:-(\\.|.))?"
BRACKETS = r"\[[!^]?+\]?+(?>\[:\w*:\]|[^\]])*+\]"
_TOKEN = rf"(?s)(?<=/)\*\*+/|\*+|{BRACKETS}|."
_MEMBER = r"(?s)\[:(\w*):\]|(.)(?:-(.))?"
_CLASSES = {
    "alnum": r"0-9A-Za-z",
    "alpha": r"A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": r"0-9",
    "graph": r"!-~",
    "lower": r"a-z",
    "print": r" -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": r"A-Z",
    "xdigit": r"0-9A-Fa-f",
}


def matcher(patterns: Iterable[str]) -> Matcher:
    """Return a test of whether any of the patterns matches a relative path.

    A pattern with a slash is matched against the whole path, and any other against the file's name.
    """
    named, rooted = [], []
    for pattern in patterns:
        if "/" in pattern.rstrip("/"):
            rooted.append(_translate("/" + pattern.strip("/")))
        else:
            named.append(_translate(pattern.rstrip("/")))
    name, path = (_any_of(each) for each in (named, rooted))
    return lambda raw: path(text := "/" + os.fsdecode(raw)) or name(text.rpartition("/")[2])


def matches(path: bytes, pattern: bytes) -> bool:
    """Whether the pattern matches the whole path, even if the pattern has no slash."""
    return bool(_compiled(pattern)("/" + os.fsdecode(path)))


def rsync_matcher(pattern: bytes) -> Matcher:
    """Return a test of a whole path, byte by byte. Raises ValueError for a malformed pattern."""
    spans = [[""]]  # The pattern is cut at each `**`, and then at each `*`.
    for token in re.findall(_RSYNC_TOKEN, pattern.decode("latin-1")):
        if token in ("[", "\\"):
            raise ValueError("a [ is not closed" if token == "[" else "it ends in a backslash")
        if token.startswith("**"):
            spans.append([""])
        elif token == "*":
            spans[-1].append("")
        elif token.startswith("["):
            spans[-1][-1] += "(?!/)" + _brackets(token, _RSYNC_MEMBER)
        else:
            spans[-1][-1] += "[^/]" if token == "?" else re.escape(token[-1])
    spans[-1][-1] += r"\Z"
    regex = _joined([_joined(parts, "[^/]") for parts in spans], ".")
    return re.compile(regex.encode("latin-1"), re.DOTALL).match


def tokens(pattern: str) -> list[str]:
    """Split a pattern into wildcards and single characters. Not for rsync's dialect."""
    return re.findall(_TOKEN, pattern)


def check_brackets(pattern: str) -> None:
    """Raise ValueError if a `[...]` is malformed. `matcher` would take it as plain text."""
    for token in tokens(pattern):
        if token == "[":
            raise ValueError("a [ is not closed. Write [[] for the character itself")
        if token.startswith("["):
            _brackets(token, _MEMBER)
            for _, low, high in re.findall(_MEMBER, token[1 + (token[1] in "!^") : -1]):
                if high and high < low:
                    raise ValueError(f"the range {low}-{high} runs backwards")


@lru_cache(maxsize=1024)
def _compiled(pattern: bytes) -> Callable[[str], object]:
    return _any_of([_translate("/" + os.fsdecode(pattern))])


def _any_of(regexes: list[str]) -> Callable[[str], object]:
    return re.compile("|".join(regexes) or "(?!)", re.DOTALL).match


def _translate(pattern: str) -> str:
    spans = [""]
    for token in tokens(pattern):
        if token.startswith("*"):
            # `**/` stands for any number of directories, or for none.
            spans.append("(?<=/)" if token.endswith("/") else "")
        elif len(token) == 1:
            spans[-1] += "." if token == "?" else re.escape(token)
        else:
            try:
                spans[-1] += _brackets(token, _MEMBER)
            except ValueError:
                spans[-1] += re.escape(token)
    spans[-1] += r"\Z"
    return _joined(spans, ".")


def _joined(spans: list[str], between: str) -> str:
    """Join the spans, allowing any number of `between` before each span but the first."""
    return spans[0] + "".join(f"(?>{between}*?{span})" for span in spans[1:])


def _brackets(token: str, member: str) -> str:
    is_negated, members = token[1] in "!^", ""
    for name, low, high in (m.groups() for m in re.finditer(member, token[1 + is_negated : -1])):
        if name is None:
            members += f"{re.escape(low[-1])}-{re.escape(max(low[-1], (high or low)[-1]))}"
        elif name in _CLASSES:
            members += _CLASSES[name]
        else:
            raise ValueError(f"there is no class [:{name}:]")
    return f"[{'^' * is_negated}{members}]"


def why_never(pattern: str) -> str:
    """Return why the pattern cannot match what its writer meant, in either dialect, or ""."""
    plain = re.sub(BRACKETS, "?", pattern)
    if ".." in plain.split("/"):
        return "no path that it is tried on has a part '..'. Write the path from the top down"
    if re.match(r"\$(\w+|\{\w+\})/", plain):
        return "variables are not expanded. Write the path out"
    if re.search(r"(?<!\\)\{[^{}]*(,|\.\.)[^{}]*\}", plain):
        return "braces are not expanded. Give one pattern for each choice, or write [{] for a brace"
    if re.search(r"\*\.\w+(\s*[,;|]\s*|\s+)\*\.\w", plain):
        return "it looks like several patterns in one. Give each by itself"
    return ""
