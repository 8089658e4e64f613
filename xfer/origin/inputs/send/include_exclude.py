"""Parse and match `--include` and `--exclude` rules, as rsync does.

A rule is `+ PATTERN` or `- PATTERN`. The first that matches decides, and what none matches is sent.
"""

import os
import re
from collections.abc import Iterable, Sequence

from xfer.base import globs
from xfer.base.errors import UsageError, show


def rules_from(given: Iterable[tuple[bytes, bytes]]) -> tuple[bytes, ...]:
    """Make rules of (sign, pattern) pairs. A pattern's own sign wins, and `!` clears the rules."""
    rules: list[bytes] = []
    for sign, text in given:
        if text == b"!":
            rules.clear()
        elif text:
            rules.append(text if text.startswith((b"+ ", b"- ")) else sign + b" " + text)
    for rule in rules:
        if reason := _why_never(rule[2:]):
            raise UsageError(f"the pattern {show(rule[2:])} cannot match: {reason}.")
    IncludeExcludeFilter(rules)  # Refuses a bad pattern before anything is sent.
    return tuple(rules)


class IncludeExcludeFilter:
    """Owns the compiled rules of one send."""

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
            self.matches = globs.rsync_matcher(whole)
        except ValueError as error:
            raise UsageError(f"the pattern {show(rule[2:])} cannot match: {error}.") from None


def check_anchors(rules: Sequence[bytes], sources: Sequence[bytes]) -> None:
    """Refuse a pattern that is the full path of something in a source, as it would never match."""
    for pattern in (rule[2:] for rule in rules if rule[2:].startswith(b"/")):
        for source in sources:
            name = os.path.basename(source)
            top = b"/" if name in (b"", b".", b"..") else b"/" + name + b"/"
            for full in {os.path.abspath(source) + b"/", os.path.realpath(source) + b"/"} - {top}:
                if pattern.startswith(full) and full.count(b"/") > 2:
                    raise UsageError(
                        f"the pattern {show(pattern)} cannot match: a leading slash stands for the "
                        f"top of the transfer. Write {show(top + pattern[len(full) :])}."
                    )


def _why_never(pattern: bytes) -> str:
    if pattern.startswith(b"~/"):
        return "~ is not expanded. Write the path from the top of the transfer"
    if b"//" in pattern or b"." in pattern.split(b"/"):
        return "no path has a part '.' or two slashes in a row. Write /NAME for a name at the top"
    return globs.why_never(os.fsdecode(pattern))
