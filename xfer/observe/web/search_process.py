"""The process that runs one search for the page.

Its argument is the home. It reads the query from stdin, and writes JSON to stdout.
"""

import signal
import sys
from pathlib import Path

from msgspec import json, to_builtins

from bus.log_lines import harmless, harmless_within
from xfer.base.errors import EXPECTED, cause
from xfer.ledger.log.damage_check import gaps_in
from xfer.ledger.log.damaged_ranges import describe
from xfer.observe.trace.trace import stories

_FILES = 20
# The most steps or hops shown for a file. A growing file may have shipped thousands of times.
_ITEMS = 200
_LIMIT_S = 60


def search(query: bytes, home: Path) -> dict[str, object]:
    try:
        found = stories(query, home, limit=_FILES + 1)
        damage = describe(gaps_in(home))
    except EXPECTED as error:
        return {"stories": [], "note": harmless(cause(error))}
    notes = [f"Only {_FILES} of the matching files are shown."] if len(found) > _FILES else []
    del found[_FILES:]
    if damage:
        notes.insert(0, f"The log is damaged, so this may be wrong or incomplete: {damage}.")
    if any(len(story.steps) > _ITEMS for story in found):
        notes.append(f"Only a file's last {_ITEMS} steps are shown. `xfer trace` has them all.")
    if not found:
        notes.append("The log does not mention it. Try its name alone, a glob, or its digest.")
    return {"stories": harmless_within(_cut(to_builtins(found))), "note": " ".join(notes)}


def _cut(value: object) -> object:
    match value:
        case list() | tuple():
            return list(map(_cut, value[-_ITEMS:]))
        case dict():
            return {key: _cut(each) for key, each in value.items()}
    return value


if __name__ == "__main__":
    signal.alarm(_LIMIT_S)  # The search ends in time even if the node is killed.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.stdout.buffer.write(json.encode(search(sys.stdin.buffer.read(), Path(sys.argv[1]))))
