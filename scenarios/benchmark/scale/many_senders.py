"""Measure one sink with many senders that all begin at the same moment."""

import os
import resource
import signal
import statistics
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bus.link.address import Address
from scenarios.benchmark.common import (
    MIB,
    check,
    figure_row,
    peak_mib,
    processor_s,
    start_clean,
    write_many,
    write_random,
)
from scenarios.network import wait_until
from scenarios.nodes import Node, Receiver, describe
from xfer.config.home import Home
from xfer.runtime.admission import invite

_DESCRIPTORS = 1024
# The sink's buffer for packets, as much again in ZeroMQ's queues, and everything else.
_MOST_MIB = 512


def senders(work: Path, size: float) -> bool:
    count, source = int(200 * size), write_many(work / "data", range(100))
    write_random(source / "large", 32 * MIB)
    homes = [Home(work / f"sender-{number:03d}", f"sender-{number:03d}") for number in range(count)]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))
    with ExitStack() as stack:
        sink = Receiver(Node(work / "archive", preexec_fn=limit), work / "in")
        stack.enter_context(sink)
        issuer, address = Home(sink.node.home), Address("127.0.0.1", sink.port)
        start_clean()
        sends = {}
        for home in homes:
            to = (
                "--to",
                str(invite(issuer, address, 3600)),
                "--into",
                home.name,
                "--timeout",
                "10m",
            )
            send = sends[home.name] = stack.enter_context(
                Node(home.path).start("send", source, *to)
            )
            stack.callback(send.kill)
            # Stop each send once its imports are done, or the first would finish before the last
            # began.
            wait_until((home.path / "lock").exists)
            send.send_signal(signal.SIGSTOP)
        began, descriptors, seconds = time.perf_counter(), 0, dict[str, float]()
        for send in sends.values():
            send.send_signal(signal.SIGCONT)
        while len(seconds) < count:
            descriptors = max(descriptors, len(os.listdir(f"/proc/{sink.process.pid}/fd")))
            ended = (name for name, send in sends.items() if send.poll() is not None)
            seconds = dict.fromkeys(ended, time.perf_counter() - began) | seconds
            time.sleep(0.05)
        sink_mib, sink_s = peak_mib(sink.process), sum(processor_s(sink.process))
        said = {name: "".join(send.communicate()) for name, send in sends.items()}
    expected = describe(source)
    for home in homes:
        is_done = sends[home.name].returncode == 0
        is_same = is_done and describe(sink.inbox / home.name / "data") == expected
        check(is_same, f"the copy of {home.name}, which said {said[home.name]!r},")
        heard = said[home.name] + "".join(file.read_text() for file in home.log.rglob("*.log"))
        check(heard.count("sender-") == heard.count(home.name) > 0, f"what {home.name} heard")
    figure = (
        f"all done in {max(seconds.values()):.0f} s, half in "
        f"{statistics.median(seconds.values()):.0f} s. The sink: {sink_mib:.0f} MiB, "
        f"{descriptors} descriptors, {sink_s:.0f} s of processor time"
    )
    title = f"{count} senders at once, each with 32 MiB and 100 small files"
    target = f"under {_MOST_MIB} MiB and {_DESCRIPTORS:,} descriptors"
    return figure_row(title, figure, target, sink_mib < _MOST_MIB and descriptors < _DESCRIPTORS)
