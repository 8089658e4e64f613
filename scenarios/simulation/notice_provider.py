"""A producer that announces its files with notices, and checks what becomes of the notices."""

import os
import re
from pathlib import Path

from msgspec import Struct

from scenarios.notices.story import pdr
from scenarios.simulation.kernel import Kernel
from scenarios.simulation.layout import OUT, Flow
from scenarios.simulation.machine import Machine
from scenarios.simulation.oracle import Oracle
from scenarios.simulation.users import Producer, by_hand, sync_up_from
from scenarios.simulation.volume import Change, Inode


class _Delivery(Struct):
    notice: str
    files: list[str]
    repeats: "_Delivery | None" = None
    is_excused: bool = False  # Any outcome is acceptable, as long as nothing is lost.
    # The files of its success replies. These are inodes, because a power loss may undo a reply's
    # rename, which is then redone.
    successes: set[Inode] = set()


class Provider(Producer):
    """Writes files and a notice for each delivery, and checks the notices' marks and replies."""

    def __init__(self, flow: Flow, machine: Machine, kernel: Kernel, oracle: Oracle) -> None:
        super().__init__(flow, machine, kernel, oracle)
        self._deliveries: dict[str, _Delivery] = {}

    def add(self) -> None:
        accepted = [d for d in self._deliveries.values() if "_done" in self._suffixes(d)]
        repeats = (
            self._random.choice(accepted) if accepted and self._random.random() < 0.2 else None
        )
        before = len(self._paths)
        for _ in range(self._random.randint(1, 2)):
            super().add()
        files = self._paths[before:] + (repeats.files[:1] if repeats else [])
        kind = self._random.choice(["lst", "PDR"] if len(files) == 1 else ["lst"])
        # This PDR names no directory, so it must lie beside its file.
        directory = os.path.dirname(files[0]) if kind == "PDR" else self._flow.origin
        delivery = _Delivery(f"{directory}/{len(self._deliveries):02}.{kind}", files, repeats)
        self._deliveries[delivery.notice] = delivery
        names = [os.path.relpath(file, directory) for file in files]
        text = "".join(f"{name}\n" for name in names)
        if kind == "PDR":
            text = pdr({names[0]: len(self._oracle.histories[files[0].encode()].states[-1])})
        with by_hand(self._kernel, self._machine):
            fd = os.open(file := Path(OUT, delivery.notice), os.O_WRONLY | os.O_CREAT)
            self._write(delivery.notice, fd, text.encode())
            os.close(fd)
            sync_up_from(self._kernel, file)
        self._oracle.notices[delivery.notice.encode()] = [file.encode() for file in files]
        if repeats:
            self._oracle.unowed.update(p.encode() for p in (delivery.notice, *self._paths[before:]))
        self._hint(file)

    def rewrite(self, path: str | None = None) -> None:
        path = path or self._random.choice(self._paths)
        if path not in self._deliveries:
            self._excuse([d for d in self._deliveries.values() if path in d.files])
            super().rewrite(path)

    def excuse_all(self) -> None:
        """Excuse every delivery, since a restored origin forgets the notices that it has marked."""
        self._excuse(list(self._deliveries.values()))

    def excuse_freed(self) -> None:
        """Excuse the sets with freed originals, which a restored sink cannot confirm again."""
        histories = self._oracle.histories
        deliveries = self._deliveries.values()
        self._excuse([d for d in deliveries if any(histories[f.encode()].freed for f in d.files)])

    def on_change(self, change: Change) -> None:
        new = change.paths()[1]
        delivery = self._deliveries.get(new.decode()[len(OUT) + 1 :].replace(".PAN", ".PDR"))
        if delivery and new.endswith(b".PAN") and b'"SUCCESSFUL"' in change.inode.data:
            delivery.successes.add(change.inode)
            if len(delivery.successes) > 1 and not delivery.is_excused:
                self._oracle.fail(f"{delivery.notice} was answered twice")
            self._oracle.check_safe(delivery.notice.encode())

    def unfinished(self) -> str:
        for delivery in self._deliveries.values():
            suffixes, repeats = self._suffixes(delivery), delivery.repeats
            ends = [["_duplicate"], ["_bad"]] if repeats else [["_done"]]
            is_excused = delivery.is_excused or bool(repeats and repeats.is_excused)
            if {"", "_proc"} & set(suffixes) or not (suffixes in ends or is_excused):
                return f"{delivery.notice} is {suffixes}"
            if delivery.notice.endswith(".PDR") and not (delivery.successes or is_excused):
                return f"{delivery.notice} is not answered"
        return ""

    def _excuse(self, deliveries: list[_Delivery]) -> None:
        for delivery in deliveries:
            delivery.is_excused = True
            self._oracle.unowed.update(path.encode() for path in (delivery.notice, *delivery.files))

    def _suffixes(self, delivery: _Delivery) -> list[str]:
        marked = re.compile(re.escape(f"{OUT}/{delivery.notice}") + "(.*)").fullmatch
        paths = (path.decode() for path, _ in self._machine.host.volume.root.walk(b"/"))
        return [match[1] for match in map(marked, paths) if match]
