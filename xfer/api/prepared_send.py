"""Take one send from its arguments to its result, for both the command and `xfer.send`.

The two differ only in where the node runs. Most imports are inside functions, so that ssh can
connect while they load.
"""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from xfer.api import arguments
from xfer.api.arguments import AnyPath, AnyPaths, AnyTexts
from xfer.api.results import Progress, Result, SinkProgress
from xfer.base.errors import UsageError, XferError, show

if TYPE_CHECKING:
    from xfer.base.actions import OnReport
    from xfer.config.home import Home
    from xfer.origin.inputs.send.job_and_tally import SendJob, SendTally
    from xfer.runtime.control.requests import SendRequest, TemporarySink
    from xfer.runtime.ssh.sender import SshSession


class SendDriver(Protocol):
    """What a send needs from its caller, which is the command or the API: a home and a node."""

    def home(self) -> "Home": ...

    def perform(
        self, request: "SendRequest", on_report: "OnReport", on_tally: Callable[["SendTally"], None]
    ) -> tuple["SendTally | None", bool]:
        """Have a node do the send. Return its last tally, and whether it was interrupted."""

    def cancel(self) -> None: ...

    def is_cancelled(self) -> bool: ...


class PreparedSend:
    """A send whose arguments have been checked. It owns the ssh sessions and the list of names."""

    def __init__(
        self,
        paths: AnyPaths,
        to: AnyTexts,
        home: Path,
        *,
        move: bool = False,
        assume_closed_after: float | None = None,
        into: AnyPath = "",
        atomic: bool = False,
        checksum: bool = False,
        dry_run: bool = False,
        timeout: float = 60.0,
        digest: str = "xxh3",
        rules: AnyTexts = (),
        exclude: AnyTexts = (),
        files_from: Iterable[AnyPath] | None = None,
        recursive: bool = False,
        bwlimit: str | float = 0,
        rsh: str = "ssh",
        xfer_path: str = "",
        wait: bool = True,
    ) -> None:
        """Raise if an argument is wrong. Otherwise the caller must call `run` or `close`."""
        self._began_s, self._wait = time.monotonic(), wait
        targets = dict.fromkeys(target.strip() for target in arguments.texts(to))
        self._urls = [target for target in targets if target.lower().startswith("ssh:")]
        self._targets = [target for target in targets if target not in self._urls]
        self._ssh_sessions: list[SshSession] = []
        sources = list(map(_absolute, arguments.several(paths)))
        if not (sources and targets):
            raise UsageError("a send needs at least one path and one sink.")
        if not timeout > 0:
            raise UsageError("--timeout must be longer than 0s.")
        if assume_closed_after is not None and not assume_closed_after >= 0:
            raise UsageError("--assume-closed-after must be 0s or longer.")
        if not wait and (dry_run or self._urls):
            other = "--dry-run" if dry_run else "ssh"
            raise UsageError(f"--no-wait and {other} do not go together.")
        with ExitStack() as stack:
            if self._urls:
                from xfer.runtime.ssh import sender

                for url in self._urls:
                    ssh = sender.SshSession(url, rsh, xfer_path)
                    self._ssh_sessions.append(stack.enter_context(ssh))
                # The others start later, so that two never ask for a password at once.
                self._ssh_sessions[0].start()
            from xfer.config.model import ASSUME_CLOSED_S
            from xfer.formats.packet import digests
            from xfer.origin.inputs.send.job_and_tally import SendJob, subdirectory

            _refuse_secrets([*sources, os.fsencode(into)])
            if assume_closed_after is None:
                assume_closed_after = ASSUME_CLOSED_S
            self.job = SendJob(
                paths=tuple(sources),
                into=subdirectory(os.fsencode(into)),
                move=bool(move),
                assume_closed_s=float(assume_closed_after),
                atomic=bool(atomic),
                checksum=bool(checksum),
                dry_run=bool(dry_run),
                algorithm=digests.named(digest).name,
                timeout_s=timeout,
                rules=_rules(arguments.several(rules), arguments.several(exclude)),
                rate=arguments.rate_of(bwlimit),
                recursive=bool(recursive) and files_from is not None,
                listed="" if files_from is None else _store(files_from, sources, home, stack),
            )
            _check_anchors(self.job)
            if not wait:  # Report a missing path now, while the caller is there to see it.
                for path in sources:
                    os.lstat(path)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def run(
        self,
        driver: SendDriver,
        on_report: "OnReport",
        on_progress: Callable[[Progress], None],
        keeps_all: bool = True,
    ) -> Result:
        """Do the send. Without `keeps_all`, the result lists problems but no other reports."""
        from msgspec import structs

        from xfer.base.actions import Report
        from xfer.runtime.control.requests import SendRequest

        kept: dict[str, list[str]] = {"problem": [], "note": [], "result": [], "status": []}
        is_cut_off = False

        def report(each: Report) -> None:
            if keeps_all or each.kind == "problem":
                kept[each.kind].append(each.text)
            on_report(each)

        def watch(tally: "SendTally") -> None:
            nonlocal is_cut_off
            for ssh in self._ssh_sessions:
                ssh.pass_on(report)
            if not (self._targets or is_cut_off) and all(ssh.is_lost for ssh in self._ssh_sessions):
                is_cut_off = True
                driver.cancel()
            on_progress(_progress(tally))

        with self._stack:
            ssh_sinks = self._set_up_ssh_sinks(driver, report)
            # If an ssh sink could not be reached, delete no original, since that sink lacks them
            # all.
            move = self.job.move and len(ssh_sinks) == len(self._urls)
            job = structs.replace(self.job, move=move)
            request = SendRequest(job, (*self._targets, *ssh_sinks), self._wait)
            is_over = driver.is_cancelled()
            tally, is_over = (None, True) if is_over else driver.perform(request, report, watch)
        return Result(
            **structs.asdict(_progress(tally) if tally else Progress()),
            seconds=time.monotonic() - self._began_s,
            interrupted=is_over and not is_cut_off,
            problems=tuple(kept["problem"]),
            notes=tuple(kept["note"]),
            would=tuple(kept["result"]),
        )

    def _set_up_ssh_sinks(self, driver: SendDriver, report: "OnReport") -> list["TemporarySink"]:
        """Set up a sink at each ssh host. A host that cannot be reached does not stop the rest."""
        from xfer.base.actions import Report

        ssh_sinks = []
        for ssh in list(self._ssh_sessions):
            try:
                ssh_sinks.append(ssh.meet(driver.home(), self.job, report, driver.is_cancelled))
            except XferError as error:
                self._ssh_sessions.remove(ssh)
                if driver.is_cancelled():
                    break
                if not (self._targets or self._ssh_sessions):
                    raise
                report(Report("problem", str(error)))
        return ssh_sinks


def _absolute(path: bytes) -> bytes:
    """Make the path absolute, since the node has another working directory.

    An empty path is left empty, so that it fails later and does not mean the working directory.
    """
    return os.path.join(os.getcwdb(), path) if path and not os.path.isabs(path) else path


def _progress(tally: "SendTally") -> Progress:
    sinks = {
        name: SinkProgress(
            sent_files=sink.delivered.files,
            sent_bytes=sink.delivered.size,
            already_there=sink.already_there.files,
            wire_bytes=sink.wire_bytes,
            given_up=sink.given_up,
            done_bytes=max(sink.settled_bytes, 0),
            trouble=sink.trouble,
        )
        for name, sink in tally.sinks.items()
    }
    return Progress(
        files=tally.found.files,
        bytes=tally.found.size,
        deleted=tally.deleted.files,
        skipped=tally.skipped,
        sinks=sinks,
        deferred=tally.deferred,
    )


def _refuse_secrets(paths: list[bytes]) -> None:
    """Refuse an invitation given as a path, since paths are logged. Refuse a NUL too."""
    for text in (os.fsdecode(path) for path in paths if b":/" in path or b"\0" in path):
        from xfer.config.invitations import without_secrets

        if without_secrets(text) != text:
            raise UsageError("an invitation was given as a path. Put --to before each invitation.")
        if "\0" in text:
            raise UsageError(f"{show(text)} is not a path: it holds a NUL.")


def _rules(signed: list[bytes], exclude: list[bytes]) -> tuple[bytes, ...]:
    if not (signed or exclude):
        return ()
    from xfer.origin.inputs.send.include_exclude import rules_from

    for rule in signed:
        if not rule.startswith((b"+ ", b"- ")):
            raise UsageError(f"the rule {show(rule)} must start with '+ ' or '- '.")
    return rules_from((b"-", text) for text in (*signed, *exclude))


def _check_anchors(job: "SendJob") -> None:
    if job.rules:
        from xfer.origin.inputs.send.include_exclude import check_anchors

        check_anchors(job.rules, [path + b"/" * bool(job.listed) for path in job.paths])


def _store(names: Iterable[AnyPath], sources: list[bytes], home: Path, stack: ExitStack) -> str:
    """Store the names of `files_from` in the home, where the node can read them."""
    from xfer.origin.inputs.send import files_from_list

    if isinstance(names, str | bytes | os.PathLike):
        raise UsageError("files_from takes the names themselves, as a list or another iterable.")
    if len(sources) != 1 or not os.path.isdir(sources[0]):
        raise UsageError("--files-from needs one path: the directory that its names are in.")
    return stack.enter_context(files_from_list.kept(home, map(os.fsencode, names)))
