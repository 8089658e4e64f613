"""The entry point of `xfer`. This is the one place that turns errors into exit statuses."""

import os
from importlib import import_module
from typing import NoReturn

import click

from cli.common import complain, home_option
from cli.standard_streams import OutputLost, StandardStreams


class _Commands(click.Group):
    """Finds each subcommand in the module of its name, and imports only the one that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        files = os.listdir(os.path.join(os.path.dirname(__file__), "commands"))
        return sorted(file[:-3] for file in files if file.endswith(".py") and file[0].islower())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = getattr(import_module(f"cli.commands.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@home_option
@click.version_option(package_name="xfer-toolkit", prog_name="xfer")
def xfer() -> None:
    """Move data between sites, and delete nothing until it has arrived."""


def main() -> NoReturn:
    streams = StandardStreams()
    status = _run()
    if failure := streams.finish():
        status = status or 1
        # A broken pipe is no news: a reader such as `head` has all that it wants.
        if not isinstance(failure, BrokenPipeError):
            complain(f"cannot write to stdout: {failure.strerror}")
    # Exit without waiting for the workers, which may be blocked in a read. xfer is safe against
    # being killed at any point, so nothing depends on a clean exit.
    os._exit(status)


def _run() -> int:
    if "_XFER_COMPLETE" in os.environ:
        from cli.commands.completion import add_completions

        add_completions(xfer)
    try:
        return xfer.main(prog_name="xfer", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "xfer"
        complain(f"{error.format_message().rstrip('.')}. See `{command} --help`.")
        return 2
    except click.Abort:
        return 130
    except OutputLost:
        return 1
    except Exception as error:
        from xfer.base.errors import EXPECTED, BadConfig, UsageError, explain

        if not isinstance(error, EXPECTED):
            raise
        if isinstance(error, BadConfig):
            for mistake in error.mistakes:
                complain(mistake)
            return 2
        if isinstance(error, FileNotFoundError) and not error.filename and _is_cwd_gone():
            complain("the working directory was deleted. Change to another, or give full paths.")
        else:
            complain(explain(error))
        return 2 if isinstance(error, UsageError) else 1


def _is_cwd_gone() -> bool:
    try:
        os.getcwdb()
    except FileNotFoundError:
        return True
    return False
