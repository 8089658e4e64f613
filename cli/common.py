"""What the commands share: the home, typed options, and the way that lines are printed."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cli.streams import OutputLost, Reader

if TYPE_CHECKING:
    from bus.link.address import Address
    from xfer.base.actions import Report
    from xfer.config.home import Home


class _Parsed(click.ParamType):  # type: ignore[type-arg]  # Generic only in newer clicks.
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from xfer.base.errors import EXPECTED

        try:
            return self._parse(value)
        except EXPECTED as error:
            self.fail(str(error), param, ctx)


def _duration(text: str) -> float:
    from xfer.base.units import parse_duration

    return parse_duration(text)


def _address(text: str) -> "Address":
    from bus.link.address import Address

    return Address.parse(text)


def _digest(text: str) -> str:
    from xfer.formats.packet import digests

    return digests.named(text).name


_STDERR_READER = Reader()

DURATION = _Parsed("duration", _duration)
ADDRESS = _Parsed("host:port", _address)

home_option = click.option(
    "--home", type=Path, metavar="DIR", help="The node's home. Also XFER_HOME."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Report in JSON.")
digest_option = click.option(
    "--digest",
    type=_Parsed("digest", _digest),
    default="xxh3",
    metavar="[xxh3|sha256|md5]",
    show_default=True,
    help="The digest of each file.",
)
expires_option = click.option(
    "--expires", type=DURATION, default="1d", show_default=True, help="The invitation's lifetime."
)
timeout_option = click.option(
    "--timeout",
    type=DURATION,
    default="1m",
    show_default=True,
    help="Give up on a sink after this long without progress.",
)


def chosen_home(option: Path | None) -> Path | None:
    chosen = option or click.get_current_context().obj or os.environ.get("XFER_HOME")
    return Path(chosen) if chosen else None


def home_path(option: Path | None) -> Path:
    from xfer.api import arguments

    path = chosen_home(option) or arguments.home_path(None)
    _provide_for_temporary_files(path)
    return path


def _provide_for_temporary_files(home: Path) -> None:
    """Large sorts and results spill into the home if, as in some containers, /tmp is read-only."""
    places = (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp")
    if not any(os.access(place, os.W_OK | os.X_OK) for place in places):
        import tempfile

        tempfile.tempdir = os.path.abspath(home)
        os.environ.setdefault("SQLITE_TMPDIR", tempfile.tempdir)


def open_home(option: Path | None, name: str | None = None) -> "Home":
    from xfer.config.home import Home

    home = Home(home_path(option), name)
    if home.warning:
        complain(home.warning)
    return home


def existing_home(option: Path | None) -> "Home":
    """For a command that would mean nothing to a new node, as after a slip in --home or sudo."""
    from xfer.base.errors import UsageError, show

    if not ((path := home_path(option)) / "xfer.toml").exists():
        raise UsageError(f"{show(path)} is no node's home. Run `xfer init NAME`, or give --home.")
    return open_home(option)


def say(text: str, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    stream.write(text + "\n")
    stream.flush()


def complain(text: str) -> None:
    from bus.lines import harmless
    from xfer.config.invitations import without_secrets

    say(f"xfer: {harmless(without_secrets(text))}", err=True)


def tell_operator(report: "Report") -> None:
    """For a standing node, which drops the message rather than wait for a stalled reader."""
    if _STDERR_READER.has_room():
        complain(report.text)


def say_json(value: object) -> None:
    import json

    say(json.dumps(value))


class Printer:
    """Prints reports as they come, and keeps the exit status that they call for."""

    def __init__(self, shows_results: bool = True) -> None:
        self._shows_results = shows_results
        self.status = 0

    def __call__(self, report: "Report") -> None:
        if report.kind == "problem":
            self.status = 1
        if report.kind != "result":
            complain(report.text)
        elif self._shows_results:
            with suppress(OutputLost):  # The work goes on, and `main` reports the loss.
                say(report.text)
