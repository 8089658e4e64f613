"""Recognise other programs' temporary files and partial downloads by their names.

Shipping such a file would archive incomplete data, and deleting it would break the program that
made it. A file that matches is never shipped, so list only names that are peculiar to one program.
docs/configuration.md lists them too.
"""

import os
import re
from collections.abc import Iterable

# For each program, a regular expression for the names of its temporary files and directories. Each
# name must begin with `.`, `~` or `_`.
_OF_TRANSFERS = {
    # rsync appends six random characters. A suffix that is a lower-case word or a number is more
    # likely to be real data, so it does not match.
    "rsync": rb"\.~tmp~|\.rsync[-_](?:partial|te?mp)"
    rb"|\.[^/]+\.(?![a-z]*\d*\Z)[A-Za-z0-9]{6}\Z",
    "Syncthing": rb"(?:\.syncthing\.|~syncthing~)[^/]+\.tmp",
    "ProFTPD or lftp": rb"\.in\.[^/]+\.",
    "Pure-FTPd": rb"\.pureftpd-(?:upload|rename)\.[^/]+",
    "a browser": rb"\.(?:com\.google\.Chrome|org\.chromium\.Chromium)\.\w{6}",
    "Hadoop": rb"\.distcp\.tmp\.[^/]+|_temporary/\d\d?",
    "AzCopy": rb"\.azDownload-[^/]+",
    "xfer": rb"\.xfer-(?:fetching|reply)(?:-[0-9a-f]+)?",
}
_OF_OTHERS = {
    "NFS": rb"\.nfs(?:[0-9a-fA-F]{8,}|[0-9A-F]{4,})",
    "FUSE": rb"\.fuse_hidden[0-9a-f]{8,}",
    "SMB": rb"\.smbdelete[A-Z]{3}[^/]+|\.__smb(?:file_[^/]+|[0-9A-Fa-f]{4,})",
    "AFS": rb"\.__afs[0-9A-Fa-f]+",
    "an editor": rb"\.[^/]+\.(?:sw[nopx]|kate-swp)|\.#[^/]+|\.~lock\.[^/]+#|\.goutputstream-\w{6}"
    rb"|~\$[^/]+\.(?:doc|xls|ppt)[xm]?",
}
# While NAME has a control file with one of these endings beside it, NAME is incomplete too.
_CONTROL_ENDINGS = {b".aria2": "aria2", b".lftp-pget-status": "lftp", b".aspera-ckpt": "Aspera"}
_ENDINGS = _CONTROL_ENDINGS | {
    b".crdownload": "a browser",
    b".opdownload": "a browser",
    b".filepart": "WinSCP",
    b"._COPYING_": "Hadoop",
    b"_.gstmp": "gsutil",
}
_PARTIAL = b".partial"
# rclone puts a hash before `.partial`. Its older releases put alternating letters and a digit.
_OF_RCLONE = rb"\.(?:(?!(?:19|20)\d{6})[0-9a-f]{8}|(?:[a-z][aeiou]){3}[a-z]\d)\.partial\Z"

_NAMES = _OF_TRANSFERS | _OF_OTHERS
_PROGRAMS = list(_NAMES)
_ANY_NAME = rb"/(?=[.~_])(?:%b)(?:/|\Z)" % b"|".join(b"(%b)" % regex for regex in _NAMES.values())
_may_match = re.compile(rb"/[.~_]").search  # So that most commands never compile `_ANY_NAME`.
_ALL_ENDINGS, _ALL_CONTROL_ENDINGS = (*_ENDINGS, _PARTIAL), tuple(_CONTROL_ENDINGS)


def by_path(path: bytes) -> str:
    """Return the program that owns the file or a directory on its relative path, or ""."""
    if _may_match(b"/" + path) and (found := re.search(_ANY_NAME, b"/" + path)):
        return _PROGRAMS[(found.lastindex or 0) - 1]
    if not path.endswith(_ALL_ENDINGS):
        return ""
    if path.endswith(_PARTIAL):
        return "rclone" if re.search(_OF_RCLONE, path) else ""
    return next(program for ending, program in _ENDINGS.items() if path.endswith(ending))


def by_control_file(source: bytes) -> str:
    """Return the program whose control file lies beside this file, or "". This reads the disk."""
    for ending, program in _CONTROL_ENDINGS.items():
        if os.path.lexists(source.removesuffix(_PARTIAL) + ending):
            return program
    return ""


def has_control_file(names: Iterable[bytes]) -> bool:
    """Whether a directory's names include a control file. If not, skip `by_control_file`."""
    return any(name.endswith(_ALL_CONTROL_ENDINGS) for name in names)


def is_transfer(program: str) -> bool:
    """Whether the program's files are incoming data, rather than deleted or editors' files."""
    return program not in _OF_OTHERS
