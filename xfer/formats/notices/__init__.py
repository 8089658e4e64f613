"""Read a notice, check the files that it lists, and compose its reply.

A notice is a file in which a provider lists the files that it has delivered. These are plain
blocking functions, meant for a worker. They rename and write nothing. They open only regular files
under the notice's own directory, to which every path here is relative.

    notice = read(directory, name, b"_proc")
    if notice.refusal is None:
        checks = check(directory, notice, earlier_checks)
    answer = reply(notice, checks, received_s, now_s)

The notice of a BagIt bag is its `bagit.txt`, so a watch names bags with `*/bagit.txt`. That notice
lists all the other files of the bag, including the tag files. A copy of the notice is shipped last,
under its original name, and so completes the bag at the sink. Read a notice again for each check,
because a bag may have gained files.
"""

from xfer.formats.notices.file_checks import check
from xfer.formats.notices.read_and_reply import is_foreign, is_reply, read, reply

__all__ = ["check", "is_foreign", "is_reply", "read", "reply"]
