"""A file that must be copied into its directory shows once, and has no receipt before that."""

import os
import shutil

import pytest

from scenarios import disks
from tests.cli.test_inheritance import GROUP, needs_root, output, without_chown
from tests.shims import environment_with
from tests.support import MIB, wait_until, write
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.stores.directory import commit
from xfer.sink.stores.directory.inbox import Inbox

pytestmark = needs_root

KILLER = """
import os, sys
if os.path.exists({flag!r}) and "recv" in sys.orig_argv:
    from xfer.fs import durable
    from xfer.sink.stores.directory import copy_for_permissions, file_writer
    real = {call}
    def call(*a, **k):
        result = real(*a, **k)
        if {when}:
            os.unlink({flag!r})
            os.kill(os.getpid(), 9)
        return result
    {call} = call
"""
REBOOTED = """
import os
from xfer.fs import linux
linux.boot_id = lambda: str(os.getpid())
"""


def receiver_killed_after(net, call, when="True", inbox=None, also=""):
    code = also + KILLER.format(flag=str(write(net.root / "flag")), call=call, when=when)
    options = {"preexec_fn": without_chown, "env": environment_with(net.root, code)}
    return net.receiver("archive", *([inbox] if inbox else []), **options)


def give_to_group(directory):
    directory.mkdir(exist_ok=True)
    os.chown(directory, -1, GROUP)
    directory.chmod(0o2770)
    return directory


@pytest.fixture
def bind():
    mounted = []

    def mount(source, target):
        source.mkdir()
        target.mkdir()
        if not disks.succeeds("mount", "--bind", source, target):
            pytest.skip("this user cannot mount a file system")
        mounted.append(target)

    yield mount
    for target in mounted:
        disks.succeeds("umount", "--lazy", target)


@pytest.mark.parametrize("also", ["", REBOOTED], ids=["killed", "rebooted"])
def test_f54_a_copy_that_went_with_its_directory_is_made_again(net, also):
    sink = receiver_killed_after(net, "copy_for_permissions.CopyDelivery.take", also=also)
    project = give_to_group(sink.inbox / "project")
    sending = net.start(write(net.root / "a", b"precious"), "--into", "project/night", "--move")
    sink.process.wait(15)
    shutil.rmtree(project / "night")
    sink.start()
    assert net.finish(sending).returncode == 0
    assert os.listdir(project / "night") == ["a"]
    assert (project / "night/a").read_bytes() == b"precious"


def test_f54_a_copy_that_went_with_its_mount_is_made_again(net, bind):
    sink = receiver_killed_after(net, "copy_for_permissions.CopyDelivery.take")
    bind(net.root / "elsewhere", sink.inbox / "project")
    sending = net.start(write(net.root / "a", b"precious"), "--into", "project", "--move")
    sink.process.wait(15)
    disks.unmount(sink.inbox / "project")
    sink.start()
    assert net.finish(sending).returncode == 0
    assert (sink.inbox / "project/a").read_bytes() == b"precious"


@pytest.mark.parametrize("also", ["", REBOOTED], ids=["killed", "rebooted"])
def test_f54_a_staged_file_that_is_taken_before_its_copy_shows_is_not_confirmed(net, also):
    sink = receiver_killed_after(net, "copy_for_permissions.CopyDelivery.take", also=also)
    project, file = give_to_group(sink.inbox / "project"), write(net.root / "a")
    sending = net.start(file, "--into", "project", "--move")
    sink.process.wait(15)
    (staged,) = sink.inbox.glob(".xfer/*.staging/*/000*")
    staged.unlink()
    sink.start()
    assert "taken from under .xfer" in net.finish(sending).stderr
    assert file.exists() and not os.listdir(project)


@pytest.mark.parametrize("call", ["os.link", "durable.rename_new"])
def test_f54_a_copy_that_has_shown_does_not_show_again_after_a_kill(net, mounts, call):
    inbox = mounts.network(net.root / "mount", net.root / "server")
    sink = receiver_killed_after(net, call, 'b"link" in a', inbox)
    project = give_to_group(net.root / "server/project")
    (net.root / "link").symlink_to("x")
    sending = net.start(net.root / "link", "--into", "project")
    sink.process.wait(15)
    (inbox / "project/link").unlink()
    sink.start()
    assert net.finish(sending).returncode == 0
    assert not os.listdir(project)


def test_f54_the_copy_of_a_cancelled_file_is_swept(net):
    sink = receiver_killed_after(net, "copy_for_permissions.CopyDelivery.take")
    project = give_to_group(sink.inbox / "project")
    sending = net.start(write(net.root / "a"), "--into", "project")
    sink.process.wait(15)
    sending.kill()
    sending.wait()
    assert os.listdir(project) == [".xfer"]
    commit.recover(
        Inbox(sink.inbox, "archive"),
        PathOwnersIndex(None),
        is_awaited=lambda _: False,
        is_due=lambda *_: True,
    )
    assert not os.listdir(project)


def test_f54_no_copy_is_made_in_another_users_directory(net):
    sink = receiver_killed_after(net, "copy_for_permissions.CopyDelivery.take")
    project = give_to_group(sink.inbox / "project")
    theirs = write(project / ".xfer/theirs").parent
    os.chown(theirs, 4343, 4343)
    theirs.chmod(0o777)
    sending = net.start(write(net.root / "a"), "--into", "project")
    sink.process.wait(15)
    assert os.listdir(theirs) == ["theirs"]
    sink.start()
    assert net.finish(sending).returncode == 0
    assert sorted(os.listdir(project)) == [".xfer", "a"]
    assert (project / "a").stat().st_gid == GROUP


def test_f54_a_file_gets_the_group_that_the_inbox_was_given_later(net):
    inbox = net.receiver("archive", preexec_fn=without_chown).inbox
    net.send(write(net.root / "first"))
    give_to_group(inbox)
    net.send(write(net.root / "a"))
    assert (inbox / "a").stat().st_gid == GROUP
    assert sorted(os.listdir(inbox)) == [".xfer", "a", "first"]


@pytest.mark.parametrize("into", [[], ["project"]])
def test_f54_a_set_shows_at_once_in_a_directory_with_its_own_group_and_acl(net, into):
    sink = receiver_killed_after(net, "durable.rename_new", 'a[3] in (b"night", b"a", b"b")')
    net.send(write(net.root / "first"))
    directory = give_to_group(sink.inbox.joinpath(*into))
    output("setfacl", "-m", "d:g:4343:rx", directory)
    names = ["a", "deep/b", "large"]
    for name in names:
        write(net.root / "night" / name, 9 * MIB if name == "large" else 10)
    sending = net.start("night", "--atomic", *(f"--into={name}" for name in into))
    sink.process.wait(15)
    for name in names:
        assert (directory / "night" / name).stat().st_gid == GROUP
        assert "group:4343:r-x" in output("getfacl", "-n", directory / "night" / name)
    sink.start()
    assert net.finish(sending).returncode == 0


@pytest.mark.parametrize("kind", ["group", "mount", "interrupted"])
def test_f54_a_file_needs_its_space_only_once(net, small_disk, bind, kind):
    disk = small_disk("disk", "40m")
    when = f"{kind == 'interrupted'} and k['offset'] < 10 << 20"
    sink = receiver_killed_after(net, "file_writer.copy_part", when, disk / "in")
    project = sink.inbox / "project"
    if kind == "group":
        give_to_group(project)
    else:
        bind(disk / "elsewhere", project)
    file = write(net.root / "large", 25 * MIB + 7)
    sending = net.start(file, "--into", "project", "--timeout", "20s")
    if kind == "interrupted":
        sink.process.wait(15)
        sink.start()
    assert net.finish(sending).returncode == 0
    assert os.listdir(project) == ["large"]
    assert (project / "large").read_bytes() == file.read_bytes()


def test_f54_a_set_without_room_for_a_copy_says_so_and_lets_others_pass(net, small_disk, bind):
    disk = small_disk("disk", "40m")
    sink = net.receiver("archive", disk / "in")
    bind(disk / "elsewhere", sink.inbox / "project")
    write(net.root / "night/large", 25 * MIB)
    sending = net.start("night", "--atomic", "--into", "project")
    wait_until(lambda: "for the copy of project/night/large" in sink.errors.read_text())
    sending.kill()
    sending.wait()
    net.send(write(net.root / "other"), "--timeout", "10s")
    assert (sink.inbox / "other").exists()
