"""Read an inbox's `stages` in `xfer.toml`. A built-in stage checks its own keys later."""

import os
import re
from collections.abc import Iterator
from typing import Any

from bus.names import is_node
from xfer.base.errors import UsageError
from xfer.base.units import parse_duration
from xfer.config.glob_settings import patterns_of
from xfer.config.model import Stage
from xfer.config.toml_tables import Table, quantity, text

COMMON_KEYS = ("name", "builtin", "match", "retries", "backoff", "parallel")
PLACEHOLDER = re.compile(r"\{(path|origin)\}")
_MOST = 32


def stages_of(inbox: Table, numbers: Iterator[int], top: str) -> tuple[Stage, ...]:
    """Return the stages of one inbox, whose directory is `top`.

    `numbers` counts the [[inbox.stages]] tables of the whole file, so that a mistake can be traced
    to its line.
    """
    stages: dict[str, Stage] = {}
    for values in inbox.take("stages", _listed, []):
        table = inbox.child(values, "[[inbox.stages]]", next(numbers))
        stage = _stage(table, top)
        if stage.name and stages.setdefault(stage.name, stage) is not stage:
            table.complain("name", f"there is a stage {stage.name} above. Give this another `name`")
    return tuple(stages.values())


def _listed(value: object) -> list[dict[str, Any]]:
    listed = value if isinstance(value, list) else [value]
    if len(listed) > _MOST:
        raise UsageError(f"that is past the limit of {_MOST} stages")
    return [each if isinstance(each, dict) else {"name": text(each)} for each in listed]


def _stage(table: Table, top: str) -> Stage:
    is_command = "command" in table.values
    command = table.take("command", _command, ())
    builtin = "" if is_command else table.take("builtin", text, "").lower()
    usual = os.path.basename(command[0]) if command else builtin
    name = table.take("name", _name, usual if is_node(usual) else "")
    if not name and (command or not is_command):
        table.require("name", '"verify"')
    own = {key: value for key, value in table.values.items() if key not in COMMON_KEYS}
    stage = Stage(
        name=name,
        command=command,
        builtin="" if is_command else builtin or name.lower(),
        match=table.take("match", lambda value: patterns_of(value, "match", top), ()),
        timeout_s=table.take("timeout", _duration, 3600.0) if is_command else 0.0,
        retries=table.take("retries", lambda value: _count(value, 0, 1000), 2),
        backoff_s=table.take("backoff", _duration, 10.0),
        parallel=table.take("parallel", lambda value: _count(value, 1, 256), 1),
        settings={} if is_command else own,
    )
    if is_command:
        table.finish()
    return stage


def _name(value: object) -> str:
    if not is_node(text(value)):
        raise UsageError(f"{value!r} cannot name a stage. Use letters, digits, '.', '_' and '-'")
    return text(value)


def _command(value: object) -> tuple[str, ...]:
    words = value if isinstance(value, list) else []
    if not (words and words[0] and all(isinstance(w, str) and "\0" not in w for w in words)):
        raise UsageError('it is run without a shell, so write a list: ["fitsverify", "{path}"]')
    if PLACEHOLDER.search(words[0]):
        raise UsageError("the program cannot be a placeholder, or senders would choose it")
    for word in words:
        if "{path}" in word and not re.fullmatch(r"[\w.,:=@/+-]*\{path\}[\w.+-]*", word):
            raise UsageError(
                f"in {word!r}, a file's name could be run as code. Make {{path}} an argument of "
                'its own, or in a script write "$XFER_PATH"'
            )
        if re.fullmatch(r"(\S*=)?\{\w*\}", word) and not PLACEHOLDER.search(word):
            raise UsageError(f"{word!r} is not known. The placeholders are {{path}} and {{origin}}")
    return tuple(words)


def _duration(value: object) -> float:
    if not (seconds := parse_duration(quantity(value))):
        raise UsageError(f'{value!r} is zero. Write a duration like "10s"')
    return seconds


def _count(value: object, least: int, most: int) -> int:
    if not (re.fullmatch("[0-9]{1,9}", quantity(value)) and least <= int(quantity(value)) <= most):
        raise UsageError(f"{value!r} is not a whole number from {least} to {most:,}")
    return int(quantity(value))
