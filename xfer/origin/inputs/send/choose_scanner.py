"""Find the roots of a send's job, and choose the scanner that walks them."""

from collections.abc import Sequence

from xfer.formats.events import Failed
from xfer.origin.inputs.scan import Scanner
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.origin.originals import Root, find_roots


def roots_of(job: SendJob) -> tuple[list[Root], list[Failed]]:
    arguments = [path + b"/." for path in job.paths] if job.listed else job.paths
    roots, failures = find_roots(arguments, job.into, job.move)
    return [*roots, *job.roots], failures


def scanner_for(job: SendJob, roots: Sequence[Root], home: bytes) -> Scanner:
    if not (job.rules or job.listed):
        return Scanner(roots, home, on_unfinished=job.on_unfinished())
    from xfer.origin.inputs.send.filtered_scan import FilesFromScanner, FilteredScanner

    scanner_class = FilesFromScanner if job.listed else FilteredScanner
    return scanner_class(job, roots, home)


def measure(job: SendJob, home: bytes) -> int:
    """The total size of the files that the job would send."""
    scanner = scanner_for(job, roots_of(job)[0], home)
    return sum(original.size for found in scanner for original in found.originals)
