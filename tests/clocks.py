"""Set the wall clock of a node's processes, also while they run. Files' times stay true."""

from tests.shims import customise

DAY_S = 86400

_SITECUSTOMIZE = """
    import os, sys, time

    def shifted_ns(true_ns=time.time_ns):
        try:
            with open(sys.argv[sys.argv.index("--home") + 1] + ".clock") as file:
                return true_ns() + int(file.read()) * 10**9
        except (OSError, ValueError):
            return true_ns()

    time.time_ns, time.time = shifted_ns, lambda: shifted_ns() / 1e9
"""


def install(directory, monkeypatch):
    customise(directory, monkeypatch, _SITECUSTOMIZE)


def shift(node, days):
    draft = node.home.with_name("clock.draft")
    draft.write_text(str(int(days * DAY_S)))
    draft.rename(f"{node.home}.clock")
