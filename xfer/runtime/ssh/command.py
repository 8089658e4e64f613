"""Parse `ssh://USER@HOST:PORT/DIR`, and build the ssh command that starts the receiver.

The directory is not part of that command. It goes over ssh's stdin, so no shell ever sees it.
"""

import os
import re
import shlex

from xfer.base.errors import UsageError

# The user and the host are restricted, so that ssh cannot take either for an option, and neither
# means anything to the shell of a ProxyCommand.
_URL = re.compile(
    r"(?i:ssh)://(?:(?P<user>\w[\w.@+-]*)@)?(?:\[(?P<ipv6>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|"
    r"(?P<host>\w[\w.-]*))(?::(?P<port>[0-9]{1,5})?)?(?P<path>/[^\0]*)",
    re.ASCII,
)
# ssh gives a command a bare PATH, without the directory that pip and pipx install into.
_XFER = "sh -c 'PATH=$PATH:$HOME/.local/bin; exec xfer \"$@\"' sh"

# As scp does, turn off what the user's ssh configuration sets up for logins.
_NO_LOGIN = (
    "-T",
    "-oRemoteCommand=none",
    "-oClearAllForwardings=yes",
    "-oPermitLocalCommand=no",
    "-oForwardAgent=no",
    "-oForwardX11=no",
)


class SshUrl:
    """The parts of an ssh target. A malformed one raises UsageError."""

    def __init__(self, text: str) -> None:
        match = _URL.fullmatch(text)
        if not match or not 0 < int(match["port"] or 22) < 65536:
            # The message does not quote the target, which may hold a password.
            raise UsageError(
                "an ssh target is written ssh://USER@HOST:PORT/DIR, where USER@ and :PORT may be "
                "left out, and /~/DIR lies in the user's home. It takes no password."
            )
        self.user, self.port = match["user"], match["port"]
        self.host = match["ipv6"] or match["host"]
        path = match["path"]
        self.directory = os.fsencode(path[1:] if path.startswith("/~") else path)


def command(url: SshUrl, rsh: str, xfer_path: str) -> list[str]:
    words = _words(rsh, "--rsh")
    if os.path.basename(words[0]) == "ssh":
        words += _NO_LOGIN
    words += ["-l", url.user] if url.user else []
    words += ["-p", url.port] if url.port else []
    xfer = " ".join(map(_quoted, _words(xfer_path, "--xfer-path"))) if xfer_path else _XFER
    if xfer.startswith("-"):
        raise UsageError("--xfer-path must start with a program.")
    return [*words, url.host, f"{xfer} recv --over-ssh ."]


def _words(text: str, option: str) -> list[str]:
    try:
        if words := shlex.split(text):
            return words
    except ValueError as error:
        raise UsageError(f"{option} is not a command: {str(error).lower()}.") from None
    raise UsageError(f"{option} is empty.")


def _quoted(word: str) -> str:
    """Quote a word for the remote shell, but let that shell expand a leading `~/`."""
    return "~/" + shlex.quote(word[2:]) if word.startswith("~/") else shlex.quote(word)
