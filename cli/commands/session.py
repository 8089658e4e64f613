"""`xfer session`: run modules in one transaction of the catalog."""

from pathlib import Path

import click

from cli.common import complain, home_option, home_path, json_option, open_home, say, say_json


@click.command()
@click.argument("commands", nargs=-1)
@click.option("--abort", is_flag=True, help="From a module, roll back. Arguments give the reason.")
@click.option("--units", is_flag=True, help="Show the storage units that sessions have open.")
@home_option
@json_option
def session(commands: tuple[str, ...], abort: bool, units: bool, as_json: bool) -> None:
    """Run shell COMMANDS in order, and commit all that they write to the catalog, or none of it.

    Each command is one module of a pipeline session. Any program that it starts joins the session
    automatically, and sees what earlier modules wrote.
    """
    from xfer.catalog.database_url import require_extra
    from xfer.catalog.sessions import client

    if units and (abort or commands):
        raise click.UsageError("--units cannot be combined with commands or --abort")
    if as_json and not units:
        raise click.UsageError("--json works only with --units")
    if abort:
        client.abort(" ".join(commands))
    elif units:
        _show_units(home_path(), as_json)
    elif not commands or not all(command.strip() for command in commands):
        raise click.UsageError("name at least one command, each in quotes, and no empty one")
    else:
        require_extra()
        from xfer.catalog.sessions import master

        master.run(open_home(), commands, complain)


def _show_units(home: Path, as_json: bool) -> None:

    from xfer.base.units import counted
    from xfer.catalog.sessions import client

    states = list(client.states(home))
    if as_json:
        say_json(states)
        return
    if not states:
        complain("no pipeline session is running in this home")
    for state in states:
        say(f"session of process {state.pid}: {counted(len(state.units), 'unit')} open")
        width = max((len(unit.series) for unit in state.units), default=0)
        for unit in state.units:
            slots = f", {unit.used} of {unit.slots} slots used" if unit.slots else ""
            say(f"  D{unit.sunum:<8} {unit.series:{width}}  {unit.open_for}{slots}")
