"""Builds the parts of a plain watch, as the watch manager does."""

from xfer.config.model import Config
from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
from xfer.ledger.log.log_files import LogFiles
from xfer.ledger.operator_decisions import PathMarks
from xfer.origin.inputs.watch.directory import WatchedDirectory
from xfer.origin.inputs.watch.next_action import ActionPlanner
from xfer.origin.inputs.watch.scanner import Selector, WatchScanner


def scanner_for(watch, home):
    versions = WatchedVersionsIndex(home / "index", LogFiles(home / "log"))
    directory = WatchedDirectory(watch, Config("summit", watches=(watch,)), bytes(home), {})
    planner = ActionPlanner(directory, versions, PathMarks())
    return WatchScanner(Selector(planner), unseen=None)
