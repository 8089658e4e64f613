"""Read the patterns in `xfer.toml`, and refuse those that cannot do what their writer meant."""

import os
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence

from xfer.base import globs
from xfer.base.errors import UsageError, show
from xfer.config.model import Watch
from xfer.config.toml_tables import file_name, texts
from xfer.config.watch_filter import WatchFilter, leaves_unfinished
from xfer.fs import unfinished_names
from xfer.fs.paths import lies_in

# A file that one of these keys matches is not deleted, so here it is safe for a pattern to match
# too much. A match on a directory covers all that the directory holds.
_KEYS_THAT_PREVENT_DELETION = ("exclude", "growing")
_ANY = "\x01"  # In example paths, this stands for any character that no pattern mentions.


def patterns_of(value: object, key: str, top: str, deletes: bool = False) -> tuple[str, ...]:
    """Check the patterns of one key, and return them in the form that `globs.matcher` expects.

    `top` is the directory whose files the patterns are matched against. If the watch `deletes`, a
    pattern that could be read in two ways is refused, unless both readings are harmless.
    """
    prevents_deletion = key in _KEYS_THAT_PREVENT_DELETION
    patterns: list[str] = []
    for written in map(file_name, texts(value)):
        try:
            _check_syntax(written)
            pattern = _from_top(written, top)
            if not prevents_deletion:
                _check_names_files(pattern, top if key == "include" else None)
        except ValueError as error:
            raise UsageError(f"the pattern {written!r} cannot be right: {error}") from None
        if deletes and (advice := _plainer_spelling(written, pattern, prevents_deletion)):
            raise UsageError(f"{written!r} is unclear for a watch that frees its files. {advice}")
        patterns.append(pattern)
        # Keep the written form too, since a full path could also be a path within the watch.
        if prevents_deletion:
            patterns += [written, *_normal_forms(pattern)]
    return tuple(dict.fromkeys(patterns))


def _normal_forms(pattern: str) -> list[str]:
    """Return the pattern in both Unicode forms, if it needs them.

    An accented letter is one character in most names, but two in many that come from a Mac.
    """
    if pattern.isascii() or not "".join(re.findall(globs.BRACKETS, pattern)).isascii():
        return []
    return [unicodedata.normalize("NFC", pattern), unicodedata.normalize("NFD", pattern)]


def _check_syntax(pattern: str) -> None:
    if "\\" in pattern.replace("[\\\\]", ""):
        raise ValueError(
            "a backslash neither escapes nor separates. Write / between directories, [*] for a "
            "star, and [\\\\] for a backslash"
        )
    if pattern.startswith(("!", "+ ", "- ")):
        raise ValueError(
            "a pattern here takes no sign. Use `include` and `exclude` instead, or write ? if a "
            "name really starts with that character"
        )
    if pattern.startswith("^") and (pattern.endswith("$") or ".*" in pattern):
        raise ValueError("it is a regular expression. Write it with *, ? and [...]")
    if reason := globs.why_never(pattern):
        raise ValueError(reason)
    globs.check_brackets(pattern)


def _from_top(written: str, top: str) -> str:
    """Rewrite `./a`, `a//b` or a full path as a path relative to `top`."""
    expanded = os.path.expanduser(written) if "/" in written else written
    parts = [part for part in expanded.split("/") if part not in ("", ".")]
    is_rooted = "/" in expanded.rstrip("/")
    if parts and expanded.startswith("/"):
        parts = _within(parts, top, is_full=expanded != written)
    if not parts:
        raise ValueError("it names the directory itself. Write * for every file")
    is_own_name = len(parts) > 1 and written.startswith(os.path.basename(top) + "/")
    if is_own_name and not written.startswith("/") and not os.path.isdir(f"{top}/{parts[0]}"):
        raise ValueError(
            f"it is tried on the path within {show(top)}. Leave out {parts[0] + '/'!r}, or put / "
            "in front if a subdirectory will have that name"
        )
    pattern = "/".join(parts) + "/" * expanded.endswith(("/", "/."))
    needs_slash = is_rooted and (len(parts) == 1 or written == "/" + pattern)
    return "/" * needs_slash + pattern


def _within(parts: list[str], top: str, is_full: bool) -> list[str]:
    """Return the parts below `top` of a pattern that begins with a slash.

    The slash itself stands for `top`, unless the pattern is plainly a full path.
    """
    top = os.path.realpath(top)
    for count in range(1, len(parts) + 1):
        if os.path.realpath(os.path.join("/", *parts[:count])) == top:
            return parts[count:] if count < len(parts) or count > 1 else parts
    is_near = parts[0] == top.split("/")[1] or os.path.exists(os.path.join("/", *parts[:2]))
    is_deep = len(parts) > 2 or (len(parts) == 2 and not re.search(r"[*?[]", parts[1]))
    if is_full or (is_near and is_deep and not os.path.isdir(os.path.join(top, parts[0]))):
        raise ValueError(
            f"it is a full path outside {show(top)}. Write the path within that directory, "
            "with no slash in front"
        )
    return parts


def _check_names_files(pattern: str, top: str | None) -> None:
    is_directory = top is not None and os.path.isdir(os.path.join(top, pattern.strip("/")))
    if pattern.endswith("/") or is_directory:
        inside = pattern.strip("/") + "/*"
        raise ValueError(f"it names a directory, and is tried only on files. Write {inside!r}")


def _plainer_spelling(written: str, pattern: str, prevents_deletion: bool) -> str:
    """Advise a clearer spelling if the pattern may delete more than its writer expects, else "".

    The writer is assumed to know only `*`, `?` and `[...]`.
    """
    brackets = [token for token in globs.tokens(pattern) if token.startswith("[")]
    if any(token.startswith("[^") for token in brackets):
        return "Write [!...] for any character but those"
    if prevents_deletion:
        return ""
    if any(re.search(r"\[:\w+:\]", token[1:]) for token in brackets):
        return "Write the class as a range, such as [0-9]"
    if re.search(r"(^|/)\*\*+/", pattern):
        deep, flat = (re.sub(r"(?<![^/])\*\*+/", new, pattern) for new in ("*/", ""))
        both = repr(flat) if "/" not in flat else f"both {flat!r} and {deep!r}"
        return f"Write {both} if `**/` may stand for no directory, or else {deep!r}"
    return "" if pattern == written else f"Write {pattern!r}"


def blocked_patterns(watch: Watch, watches: Sequence[Watch]) -> Iterator[tuple[str, str]]:
    """Yield (key, complaint) for each pattern of which this watch would never get a file.

    The test builds example paths for the pattern, and sees whether something blocks them all.
    """
    earlier = watches[: next(n for n, other in enumerate(watches) if other is watch)]
    rivals = [other for other in earlier if other.dir == watch.dir]
    in_the_way = [p for w in (watch, *rivals) for p in w.exclude]
    if any(re.search(r"\[[!^]", p) for p in in_the_way + [p for w in rivals for p in w.include]):
        return  # Examples prove nothing if a pattern matches all but a few characters.
    deeper = [w.dir for w in watches if w.dir != watch.dir and lies_in(w.dir, watch.dir)]
    own, others = WatchFilter(watch), [WatchFilter(rival) for rival in rivals]

    def obstacle(path: bytes) -> str:
        if not own.takes(path):
            return "its `exclude` leaves them all out, and always wins. Narrow that"
        if any(other.takes(path) for other in others):
            return (
                "a watch above has the same directory, and takes them first. Put this one before "
                "it, or exclude them there. To send a file to both sinks, list both in one `to`"
            )
        if any(lies_in(os.path.join(watch.dir, path), top) for top in deeper):
            return "they belong to the watch of a deeper directory"
        if leaves_unfinished(watch) and unfinished_names.by_path(path):
            return "they count as unfinished. Add `skip_unfinished = false` to ship them"
        return ""

    key = "notice" if watch.notice else "include" if watch.include else "dir"
    left_over = [path for rival in rivals for p in rival.exclude for path in _examples(p)]
    for pattern in watch.notice or watch.include or ("*",):
        examples = [*_examples(pattern), *filter(globs.matcher([pattern]), left_over)]
        if examples and all(map(obstacle, examples)):
            files = "files" if key == "dir" else f"files that match {pattern!r}"
            yield key, f"this watch would get no {files}: {obstacle(examples[0])}"


def _examples(pattern: str) -> list[bytes]:
    """Return paths that match the pattern, and that differ from each other as much as they can."""
    is_rooted = "/" in pattern.rstrip("/")
    tokens = globs.tokens("/" + pattern.strip("/"))[1:]
    choices = {token: _characters(token) for token in tokens if not token.startswith("*")}
    stars = [_ANY, "", _ANY * 100, *[f"{_ANY}/{_ANY}"] * is_rooted]
    paths = []
    for turn in range(max(map(len, choices.values()), default=1)):
        for star in stars:
            path = "".join(
                choices[token][turn % len(choices[token])]
                if token in choices
                else star + "/" * bool(star and token.endswith("/"))
                for token in tokens
            )
            paths += [path] if is_rooted else [path, f"{_ANY}/{path}"]
    return [os.fsencode(path) for path in paths if all(path.split("/"))]


def _characters(token: str) -> str:
    """Return sample characters that match one token of a pattern."""
    if len(token) == 1:
        return _ANY if token == "?" else token
    matches = globs.matcher([token])
    candidates = dict.fromkeys(_ANY + string.printable + token)
    return "".join(each for each in candidates if matches(os.fsencode(each))) or _ANY
