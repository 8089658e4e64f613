"""`xfer carry`: unload and load a disk that is carried between sites."""

import os
from pathlib import Path

import click

from cli.common import Printer, complain, home_option, json_option, open_home, say, say_json


@click.command()
@click.argument("directory", type=Path)
@click.option("--peer", default="", metavar="NAME", help="The disk's peer, if several use disks.")
@home_option
@json_option
def carry(directory: Path, peer: str, as_json: bool) -> int:
    """Unload this node's packets from the disk at DIRECTORY, and load those for its peer."""

    from xfer.base.units import counted, format_size
    from xfer.runtime.control.requests import CarryRequest
    from xfer.runtime.run_request import perform
    from xfer.transport.links.carried_disk import DiskVisitTally

    printer, request = Printer(), CarryRequest(os.path.abspath(bytes(directory)), peer)
    done, was_interrupted = perform(open_home(), request, DiskVisitTally, printer)
    if was_interrupted or done is None:
        complain("interrupted. Nothing is lost; run this again before the disk leaves.")
        return 1
    if as_json:
        say_json(done)
        return printer.status
    unloaded = f"unloaded {counted(done.unloaded, 'packet')} ({format_size(done.unloaded_bytes)})"
    loaded = f"loaded {counted(done.loaded, 'packet')} ({format_size(done.loaded_bytes)})"
    more = " A send has more, which waits for the next trip." if done.send_has_more else ""
    more = " The disk is full, and more waits." if done.is_full else more
    safe = " It is safe to unplug." if done.is_synced else ""
    say(f"{unloaded} from {done.peer}; {loaded} for {done.peer}.{more}{safe}")
    return printer.status
