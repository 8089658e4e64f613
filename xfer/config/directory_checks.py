"""Refuse a directory name that looks like a URL, or that the user expected to be expanded."""

import os
import re

from xfer.base.errors import UsageError

_REMOTE = r"[\w.+-]+:[/\\~]|[\w.-]+@[^/]+:|\[[0-9A-Fa-f:]+\]:|\\\\"
_UNEXPANDED = {
    r"%[-_^]?[A-Za-z]|%\w+%": "date fields such as %Y are not filled in",
    r"\$[A-Za-z_{(]|`.+`": "variables and commands are not expanded",
    r"[{}]": "placeholders are not filled in",
    r"[*?]": "wildcards are not expanded",
}


def check_directory(written: str, base: str, takes_from: bool = False) -> None:
    """Raise UsageError if the name looks remote, or holds a variable, placeholder or wildcard.

    Only the part of the path that does not exist yet is checked, so a user who really wants such a
    name can create it first. A relative name starts at `base`. With `takes_from`, the placeholder
    `{from}` is allowed.
    """
    expanded = existing = os.path.expanduser(written)
    while existing and not os.path.isdir(os.path.join(base, existing)):
        existing = os.path.dirname(existing)
    new, reason = expanded[len(existing) :], ""
    if not existing and re.match(_REMOTE, new):
        reason = "it must be a directory of this machine, not a URL or a path on another host"
    elif not existing and new.startswith("~"):
        reason = "no such user is known"
    elif takes_from and re.search(r"(?<!\$)\{(?!from\})|^[^{]*\}", new):
        reason = "the only placeholder is {from}"
    else:
        new = new.replace("{from}", "from") if takes_from else new
        reason = next((why for regex, why in _UNEXPANDED.items() if re.search(regex, new)), "")
    if reason:
        advice = "If that really is its name, create it first."
        raise UsageError(f"{written!r} cannot be used: {reason}. {advice}")
