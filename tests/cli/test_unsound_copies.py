"""An original that waits while an audit finds its copy unsound is sent again before it goes."""

import shutil
from hashlib import md5

import pytest

from tests.support import wait_until

_AT_ONCE = 'after = "delete"'
_FILES = {"lost": b"only this copy goes", "sound": b"this copy stays"}


def _deliver_to_archive(site, terms):
    """The mirror is down, so the shipment stays open."""
    net = site("two-sinks")
    net.edit("summit", _AT_ONCE, terms)
    for name, content in _FILES.items():
        net.put(f"summit/out/{name}", content)
    if "notice" in terms:
        lines = (f"{md5(content).hexdigest()}  {name}\n" for name, content in _FILES.items())
        net.put("summit/out/set.md5", "".join(lines).encode())
    net.start("archive", "base", "summit")
    net.await_logged(" archive receipt ")
    return net


def _lose_and_audit(net):
    (net.root / "archive/in/lost").unlink()
    result = net.nodes["summit"].run("audit", "archive")
    assert result.returncode == 1 and "missing lost" in result.stdout


def _assert_freed_only_when_both_hold_them(net):
    net.start("mirror")
    wait_until(lambda: not _FILES.keys() & net.held("summit/out").keys())
    for sink in ("archive", "mirror"):
        assert _FILES.items() <= net.held(f"{sink}/in").items()


@pytest.mark.parametrize(
    ("terms", "is_restarted"),
    [
        (_AT_ONCE, False),
        (_AT_ONCE, True),
        ('after = { delete = "1s" }', False),
        (f'{_AT_ONCE}\nnotice = "*.md5"', False),
    ],
)
def test_a_finding_counts_while_the_shipment_waits_for_another_sink(site, terms, is_restarted):
    net = _deliver_to_archive(site, terms)
    _lose_and_audit(net)
    if is_restarted:
        net.stop("summit")
        net.start("summit")
    _assert_freed_only_when_both_hold_them(net)


@pytest.mark.parametrize("terms", ['after = { delete = "1h" }', f'{_AT_ONCE}\nnotice = "*.md5"'])
def test_a_finding_outlasts_a_later_shipment_to_another_sink(site, terms):
    net = _deliver_to_archive(site, terms)
    whole = net.texts["summit"]
    net.configure("summit", whole[: whole.index("[[watch]]")])
    net.do("reload")
    net.await_logged(" released ")
    _lose_and_audit(net)
    net.configure("summit", whole)
    net.do("reload")
    net.await_logged(" held_by=archive ")
    if "1h" in terms:
        net.edit("summit", terms, _AT_ONCE)
        net.do("reload")
    _assert_freed_only_when_both_hold_them(net)


def test_a_finding_outlasts_a_restore_that_keeps_the_index(site):
    """The backup has the finding, but lacks a later stream that the index has read."""
    terms = 'after = { delete = "1h" }'
    net = _deliver_to_archive(site, terms)
    net.start("mirror")
    net.await_logged(" released ")
    net.stop("mirror")
    _lose_and_audit(net)
    net.stop("summit")
    log = net.root / "summit/log"
    backup = shutil.copytree(log, net.root / "backup")
    net.start("summit")
    for name in "ab":  # The scan that finds the second has the index read the plan of the first.
        net.put(f"summit/out/{name}")
        net.await_logged(f" path={name} ")
    net.stop("summit")
    shutil.rmtree(log)
    backup.rename(log)
    net.edit("summit", terms, _AT_ONCE)
    net.start("summit")
    _assert_freed_only_when_both_hold_them(net)


def test_a_move_keeps_the_original_until_it_is_run_again(site):
    net = site("two-sinks")
    for name, content in _FILES.items():
        net.put(f"data/{name}", content)
    net.start("archive", "base", "summit")
    move = ("send", f"{net.root}/data/.", "--to", "archive", "--to", "mirror", "--move")
    with net.nodes["summit"].start(*move) as send:
        net.await_logged(" archive receipt ")
        _lose_and_audit(net)
        net.start("mirror")
        _, errors = send.communicate()
    assert net.held("data").keys() == {"lost"}
    assert send.returncode == 1 and "an audit found" in errors
    net.do(*move)
    assert not net.held("data") and net.held("archive/in") == net.held("mirror/in") == _FILES
