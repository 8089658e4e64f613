"""Read a notice, check the files that it lists, and word its reply.

Plain functions for a worker. They rename and write nothing, and open nothing but regular files
under the notice's own directory, to which every path here is relative.

    notice = read(directory, name, b"_proc")
    if notice.refusal is None:
        checks = check(directory, notice, earlier_checks)
    answer = reply(notice, checks, received_s, now_s)

The notice of a bag is its `bagit.txt`, so a watch names bags with `*/bagit.txt`. Its files are all
the others in the bag, tag files too. The copy of the notice that travels last, under its first
name, makes the bag whole. Read a notice again for each check: a bag may have gained files.
"""

from xfer.formats.notices.file_checks import check
from xfer.formats.notices.model import (
    LIMIT,
    SUFFIXES,
    BadNotice,
    FileCheck,
    FileFault,
    ListedFile,
    Notice,
    NoticeReply,
)
from xfer.formats.notices.reader import is_foreign, read
from xfer.formats.notices.replies import is_reply, reply

__all__ = [
    "LIMIT",
    "SUFFIXES",
    "BadNotice",
    "FileCheck",
    "FileFault",
    "ListedFile",
    "Notice",
    "NoticeReply",
    "check",
    "is_foreign",
    "is_reply",
    "read",
    "reply",
]
