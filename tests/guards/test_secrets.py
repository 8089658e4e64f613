"""Keys and the control socket are their owner's alone, and no secret is written anywhere else."""

import base64
import os
import stat

import pytest

from bus import keys
from tests.support import as_ordinary_user, one_line, wait_until, write
from xfer.config.invitations import Invitation


def without_umask():
    as_ordinary_user()
    os.umask(0)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def spellings(secret):
    """Part of it as it stands in any usual encoding, wherever it starts in what was encoded."""
    yield from (secret, repr(secret)[2:-1].encode(), secret.hex().encode())
    for start in range(5):
        yield base64.b32encode(secret[start : start + 5])
        yield base64.b64encode(secret[start : start + 9])
        yield base64.urlsafe_b64encode(secret[start : start + 9])


def is_in(secret, text):
    return any(spelling.lower() in text.lower() for spelling in spellings(secret))


def secrets_of(home):
    seed = keys.from_text((home / "secret.key").read_text().strip())
    return [seed, keys.SecretKey(seed).curve_secret()]


@pytest.mark.parametrize("exists", [False, True], ids=["a new home", "an open directory"])
def test_without_a_umask_nobody_else_reads_the_key_or_admits_a_peer(net, tmp_path, exists):
    home = tmp_path / "archive.home"
    if exists:
        home.mkdir(0o755)
        (home / "control").mkdir(0o755)
    net.receiver("archive", preexec_fn=without_umask)
    net.send(write(tmp_path / "a"))
    assert mode_of(home) == (0o755 if exists else 0o700)
    assert mode_of(home / "secret.key") == 0o600
    assert mode_of(home / "control") == 0o700 and (home / "control/socket").is_socket()
    admitting = [home / "xfer.toml", *home.glob("peers*"), *home.glob("invitations*")]
    admitting += [*home.glob("peers/*"), *home.glob("invitations/*")]
    assert len(admitting) == 5 and not any(mode_of(path) & 0o022 for path in admitting)


def test_a_key_that_others_could_read_is_closed_to_them_and_that_is_said(net):
    home, key = net.summit.home, net.summit.run("key").stdout
    home.chmod(0o755)
    (home / "secret.key").chmod(0o644)
    result = net.summit.run("key")
    assert "secret.key was open to other users" in one_line(result, 0) and result.stdout == key
    assert mode_of(home / "secret.key") == 0o600 and not net.summit.run("key").stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_key_that_cannot_be_closed_to_others_is_used_with_a_warning(net):
    home = net.summit.home
    (home / "secret.key").chmod(0o644)
    os.chown(home / "secret.key", 12345, 12345)
    assert not net.summit.run("key").stderr  # The home itself keeps them out.
    home.chmod(0o755)
    assert "other users can read" in one_line(net.summit.run("key"), 0)


def test_no_secret_reaches_any_output_or_any_other_file(net, tmp_path):
    file, text = write(tmp_path / "a"), net.archive.invitation
    summit, archive = net.summit, net.archive.node
    token = text.rpartition("/")[2]
    results = [
        summit.run(*arguments)
        for arguments in [
            ("send", file, "--to", text, "--json"),
            ("send", file, "--to", text, text, "--json"),  # The second is taken for a path.
            ("send", file, "--to", token),
            ("send", file, "--to", text, "--into", text),
            ("send", file, "--to", text[:-1]),
            ("recv", "in", "--listen", text),
            (text,),
            ("key", text),
            ("trace", "a", "--json"),
            ("pack", file, "-o", "a.jar"),
            ("inspect", "a.jar", "--json"),
        ]
    ]
    assert [result.returncode for result in results] == [0, 2, 2, 2, 2, 2, 2, 2, 0, 0, 0]
    results += [net.try_send(file, node=net.node("ship")), archive.run("log", "--json")]
    wait_until(lambda: "admitted summit" in net.archive.errors.read_text())
    written = {f"{result.args}": (result.stdout + result.stderr).encode() for result in results}
    files = [f for f in tmp_path.rglob("*") if f.is_file() and f.name != "secret.key"]
    written |= {str(file): bytes(file) + file.read_bytes().strip(b"\0") for file in files}

    invitation = Invitation.parse(text)
    secrets = [invitation.secret, invitation.joining_key().curve_secret()]
    secrets += [*secrets_of(summit.home), *secrets_of(archive.home)]
    assert [where for where, text in written.items() if any(is_in(s, text) for s in secrets)] == []
    assert is_in(invitation.secret, text.encode())  # The search does find them where they are.
    assert is_in(secrets_of(summit.home)[0], (summit.home / "secret.key").read_bytes())


def test_a_waiting_job_keeps_its_invitation_from_others_and_only_until_it_is_done(net, tmp_path):
    invitation, home = net.archive.invitation, net.node("summit", preexec_fn=without_umask).home
    secret = Invitation.parse(invitation).secret
    net.archive.kill()
    net.receiver("summit")
    net.summit.run(
        "send", write(tmp_path / "a"), "--to", invitation, "--no-wait"
    ).check_returncode()

    def holders():
        files = [file for file in home.rglob("*") if file.is_file() and file.suffix != ".draft"]
        return [file for file in files if is_in(secret, file.read_bytes().strip(b"\0"))]

    (job,) = holders()
    assert (mode_of(job), mode_of(job.parent)) == (0o600, 0o700)
    net.archive.start()
    wait_until(lambda: not job.exists())
    assert not holders() and (net.archive.inbox / "a").exists()
