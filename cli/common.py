"""What the commands share: common options, opening the home, and printing."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cli.standard_streams import OutputLost, StderrProbe

if TYPE_CHECKING:
    from bus.link.address import Address
    from xfer.base.actions import Report
    from xfer.config.home import Home

Texts = tuple[str, ...]  # The values of an argument or an option that may be repeated.


class _Parsed(click.ParamType):  # type: ignore[type-arg]  # Generic only in newer clicks.
    """An option type that parses with one of xfer's functions, and reports its errors."""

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


def _note_home(context: click.Context, _: click.Parameter, home: Path | None) -> None:
    """Keep --home for `chosen_home`. A subcommand inherits its group's, unless it has its own."""
    context.obj = home or context.obj


_STDERR = StderrProbe()

DURATION = _Parsed("duration", _duration)
ADDRESS = _Parsed("host:port", _address)

home_option = click.option(
    "--home",
    type=Path,
    metavar="DIR",
    expose_value=False,
    callback=_note_home,
    help="The node's directory. Overrides XFER_HOME.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Report in JSON.")
digest_option = click.option(
    "--digest",
    type=_Parsed("digest", _digest),
    default="xxh3",
    metavar="[xxh3|sha256|md5]",
    show_default=True,
    help="The algorithm that verifies each file.",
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


def chosen_home() -> Path | None:
    """Return the home that --home or XFER_HOME names, or None if the user chose none."""
    chosen = click.get_current_context().obj or os.environ.get("XFER_HOME")
    return Path(chosen) if chosen else None


def home_path() -> Path:
    from xfer.api import arguments

    path = chosen_home() or arguments.home_path(None)
    _provide_for_temporary_files(path)
    return path


def _provide_for_temporary_files(home: Path) -> None:
    """Put temporary files in the home if no usual place is writable, as in some containers."""
    places = (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp")
    if not any(os.access(place, os.W_OK | os.X_OK) for place in places):
        import tempfile

        tempfile.tempdir = os.path.abspath(home)
        os.environ.setdefault("SQLITE_TMPDIR", tempfile.tempdir)


def open_home(name: str | None = None) -> "Home":
    from xfer.config.home import Home

    home = Home(home_path(), name)
    if home.warning:
        complain(home.warning)
    return home


def existing_home() -> "Home":
    """Open a home, but refuse to create one.

    This is for commands that make no sense on a new node. There, a missing home means a mistyped
    --home, or a run under sudo.
    """
    from xfer.base.errors import UsageError, show

    if not ((path := home_path()) / "xfer.toml").exists():
        raise UsageError(f"{show(path)} has no xfer.toml. Run `xfer init NAME`, or give --home.")
    return open_home()


def say(text: str, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    stream.write(text + "\n")
    stream.flush()


def complain(text: str) -> None:
    """Print a message on stderr, with control characters escaped and invitations hidden."""
    from bus.log_lines import harmless
    from xfer.config.invitations import without_secrets

    say(f"xfer: {harmless(without_secrets(text))}", err=True)


def tell_operator(report: "Report") -> None:
    """Print a standing node's report, or drop it if stderr is blocked. The node must not wait."""
    if _STDERR.has_room():
        complain(report.text)


def say_json(value: object) -> None:
    """Print the value as one line of JSON. It may hold Structs."""
    import json

    import msgspec

    say(json.dumps(value, default=msgspec.to_builtins))


def say_json_list(pages: Iterable[Iterable[object]]) -> None:
    """Print the values of all the pages as one JSON list, with a value on each line.

    Each page is held back until it is known whether a comma must follow it.
    """
    import json

    import msgspec

    encode = json.JSONEncoder(default=msgspec.to_builtins).encode
    before, held = "[", ""
    for page in pages:
        if held:
            say(f"{before}{held},")
            before = ""
        held = ",\n".join(map(encode, page))
    say(f"{before}{held}]")


class Printer:
    """Prints reports as they come. `status` is the exit status: 1 after any problem."""

    def __init__(self, shows_results: bool = True) -> None:
        self._shows_results = shows_results
        self.status = 0

    def __call__(self, report: "Report") -> None:
        if report.kind == "problem":
            self.status = 1
        if report.kind != "result":
            complain(report.text)
        elif self._shows_results:
            # The work continues, and `main` reports the lost output at the end.
            with suppress(OutputLost):
                say(report.text)
