"""`xfer check`: validate a node's configuration."""

import os
import shutil

import click

from cli.builtin_stages import STAGES
from cli.common import complain, existing_home, home_option, json_option, say, say_json


@click.command()
@home_option
@json_option
def check(as_json: bool) -> None:
    """Check xfer.toml, and list each mistake with its line and a fix."""
    from xfer.base.errors import BadConfig, show
    from xfer.base.units import counted
    from xfer.origin.inputs.watch.unseen_writers import why_unseen_by
    from xfer.origin.release.writer_evidence import advice_on_unseen
    from xfer.sink.pipeline.step_builder import prepare

    try:
        node = existing_home()
        prepare(config := node.config, node.path, STAGES)
    except BadConfig as error:
        if as_json:
            say_json({"ok": False, "mistakes": error.mistakes})
        raise
    for watch in (watch for watch in config.watches if not os.path.isdir(watch.dir)):
        complain(f"the watched {show(watch.dir)} is not there yet; the node will wait for it")
    for watch in config.watches:
        if why := why_unseen_by(watch, bytes(node.path)):
            complain(advice_on_unseen(watch, why))
    stages = (stage for rule in config.inboxes.values() for stage in rule.stages if stage.command)
    for name, program in dict.fromkeys((stage.name, stage.command[0]) for stage in stages):
        # This is only a warning, since the node may run with another PATH. A relative path starts
        # at the home, where the node runs its stages.
        if not shutil.which(node.path / os.path.expanduser(program) if "/" in program else program):
            complain(f"the stage {name} cannot run {show(program)}: no such program is found here")
    if as_json:
        say_json({"ok": True, "mistakes": []})
    else:
        inboxes = len({rule.dir for rule in config.inboxes.values()})
        parts = f"{counted(len(config.peers), 'peer')}, {len(config.watches)} watched"
        file = show(node.path / "xfer.toml")
        say(f"{file} is sound: {config.name}, {parts} and {inboxes} inbox directories")
