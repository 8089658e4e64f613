import os

import pytest

from bus import keys
from bus.signed_streams import Topic
from tests.support import shipment, write
from tests.xfer.observe.logs import ONE, START_US, Logs, file
from xfer.base.errors import XferError
from xfer.base.ranges import Ranges
from xfer.formats import events as ev
from xfer.fs.paths import status_text
from xfer.observe.log import word_index
from xfer.observe.trace.trace import stories

IT = Ranges([0])
HELD = {"archive": IT}
PLAN = ev.Planned(ONE, ("archive",), "xxh3", watch=b"/out#1")
RELAYED = ("base", ev.Relayed(ONE, "summit", 1, ("archive",)))
ONWARD = ("city", ev.Relayed(ONE, "base", 2, ("archive",)))
RECEIVED = ("archive", ev.Received(ONE, "base", 2))
RECEIPT = ("archive", ev.Receipt(ONE, "x", b"/in", "m"))
FULL = ("archive", ev.Waiting(ONE, "the disk is full"))
REFUSAL = [
    ("archive", ev.Refused(ONE, 0, b"a", "Is a directory")),
    ("archive", ev.Receipt(ONE, "x", b"/in", "m", refused=IT)),
]
FREED = [RECEIPT, ("summit", ev.Released(ONE, IT, holders=HELD))]
DOUBT = ("summit", ev.Doubted("archive", "1", "its log has lost receipts"))


@pytest.fixture
def logs(tmp_path):
    return Logs(tmp_path)


def play(logs, *said, plan=PLAN):
    logs.say("summit", plan, file(b"a"))
    for node, event in said:
        (logs.note if isinstance(event, ev.Decision) else logs.say)(node, event)
    (story,) = stories("a", logs.home)
    return story


def waits(story):
    return [f"{wait.node} {wait.kind}" for wait in story.waits]


def found(logs, query, **options):
    return [story.path for story in stories(query, logs.home, **options)]


@pytest.mark.parametrize(
    ("said", "expected", "words"),
    [
        ([], ["summit queue"], "for archive"),
        ([("summit", ev.Sent(ONE, "archive", ("base",), IT))], ["summit sent"], "from base"),
        ([("summit", ev.Sent(ONE, "archive", ("ship",), IT, 1))], ["summit disk"], "carried"),
        ([RELAYED], ["base relay"], "queue for archive"),
        ([RELAYED, ONWARD], ["city relay"], "queue for archive"),
        (
            [RELAYED, ("base", ev.Holds(ONE, "archive", 1, IT, stuck=True))],
            ["base relay"],
            "no live",
        ),
        ([RELAYED, ("base", ev.Loaded(ONE, "archive", IT, 1))], ["base disk"], "carried"),
        ([RELAYED, ("base", ev.Dropped(ONE, "archive", "full"))], ["summit resend"], "base no"),
        ([RELAYED, ("base", ev.Dropped(ONE, "mirror", "full"))], ["base relay"], "archive"),
        ([FULL, ("archive", ev.Holds(ONE, "archive", 1, lacks=IT))], ["archive sink"], "is full"),
        ([RELAYED, FULL, RECEIVED], ["archive delivering"], "synced"),
        ([RELAYED, RECEIVED, RECEIPT], ["summit release"], "receipts"),
        ([RELAYED, ("summit", ev.Asked(ONE, "archive", 1, IT, IT))], ["summit withdrawn"], "say"),
        (FREED, ["summit deleting"], "deleted"),
        ([*FREED, ("summit", ev.Kept(ONE, 0, b"/out/a", "busy"))], ["summit retry"], "busy"),
        ([*FREED, ("summit", ev.Deleted(ONE, IT))], [], ""),
        ([*REFUSAL, ("summit", ev.Released(ONE))], ["summit retry"], "Is a directory"),
        ([("summit", ev.Paused("archive", by="ann"))], ["summit paused", "summit queue"], "ann"),
        ([("summit", ev.Paused(watch=b"/out"))], ["summit paused", "summit queue"], "/out"),
        ([("summit", ev.Paused("other"))], ["summit queue"], ""),
        (
            [("summit", ev.Paused("archive")), ("summit", ev.Resumed("archive"))],
            ["summit queue"],
            "",
        ),
        ([RELAYED, ("base", ev.Paused("archive"))], ["base paused", "base relay"], "resume"),
        ([("summit", ev.Retired("archive"))], ["summit retired"], "none holds it"),
        ([*FREED, ("summit", ev.Deleted(ONE, IT)), DOUBT], ["summit doubt"], "audit archive"),
        ([*FREED, DOUBT, ("summit", ev.Cleared("archive", "1"))], ["summit deleting"], ""),
        (
            [
                ("summit", ev.Cancelled(b"/out", since_us=9)),
                ("summit", ev.Released(ONE, cancelled="x")),
            ],
            ["summit cancelled"],
            "xfer retry",
        ),
    ],
)
def test_a_story_ends_with_what_the_file_waits_for_and_where(logs, said, expected, words):
    story = play(logs, *said)
    assert waits(story) == expected
    assert words in " ".join(wait.text for wait in story.waits)


def test_a_grace_and_a_delay_are_told_with_their_ends(tmp_path):
    both = ev.Planned(ONE, ("archive", "mirror"), "xxh3", watch=b"/out#1")
    satisfied = ("summit", ev.Satisfied(ONE, START_US, START_US + 3600 * 10**6))
    story = play(Logs(tmp_path / "1"), RECEIPT, satisfied, plan=both)
    assert waits(story) == ["summit queue", "summit grace"] and story.waits[0].sink == "mirror"
    assert "2027-01-15T09:00:00Z" in story.waits[1].text
    delayed = ev.Planned(ONE, ("archive",), "xxh3", watch=b"/out#1", delay_s=86400)
    story = play(
        Logs(tmp_path / "2"), RECEIPT, ("summit", ev.Released(ONE, holders=HELD)), plan=delayed
    )
    assert waits(story) == ["summit delay"] and "2027-01-16T08:00:03Z" in story.waits[0].text


def test_a_member_of_an_atomic_set_has_a_story_before_it_is_read_and_when_another_is_refused(logs):
    plan = ev.Planned(ONE, ("archive",), "xxh3", 3, path=b"a", source=b"/out/a", set_files=2)
    logs.say("summit", plan, *(ev.Listed(ONE, name, b"/out/" + name, "") for name in (b"a", b"b")))
    for name in "ab":
        (story,) = stories(name, logs.home)
        assert waits(story) == ["summit queue"] and "set of 2 files" in story.steps[0].text
    logs.say("summit", file(b"a"), file(b"b", 1))
    logs.say("archive", REFUSAL[0][1], ev.Receipt(ONE, "x", b"/in", "m", refused=Ranges.below(2)))
    (story,) = stories("b", logs.home)
    assert [step.event for step in story.steps] == ["planned", "file", "receipt"]
    assert story.steps[-1].text == "refused the whole set"


def test_a_long_wait_is_told_once_and_a_cancel_before_what_it_caused(logs):
    asking = [
        ("summit", ev.Asked(ONE, "archive", 1, IT)),
        ("base", ev.Holds(ONE, "archive", 1, IT)),
        FULL,
    ]
    cancel = ("summit", ev.Cancelled(b"/out/a", since_us=9))
    story = play(logs, *asking * 5, cancel, ("summit", ev.Released(ONE, cancelled="told to")))
    told = " ".join(step.event for step in story.steps)
    assert told == "planned file asked holds waiting cancelled released"


def test_a_copy_that_an_audit_found_damaged_counts_again_once_it_is_repaired(logs):
    unsound = ev.Unsound("archive", b"a", b"/out/a", "d" * 32, "damaged")
    story = play(logs, *FREED, ("summit", ev.Deleted(ONE, IT)), ("summit", unsound))
    assert story.state == "an audit found it damaged at archive; the original is deleted"
    assert waits(story) == ["summit repair"]
    name = shipment(logs.now_us + 1)
    logs.say("summit", ev.Planned(name, ("archive",), "xxh3", restores="x"), file(b"a", 0, name))
    assert waits(stories("a", logs.home)[0]) == ["summit queue"]
    logs.say("archive", ev.Receipt(name, "x", b"/in", "m"))
    logs.say("summit", ev.Released(name, holders=HELD))
    (story,) = stories("d" * 32, logs.home)
    assert (story.state, story.waits) == ("delivered to archive; the original is deleted", [])


def test_a_shipment_that_only_a_restatement_closed_waits_for_nothing(logs):
    play(logs, RELAYED)
    logs.restart()
    logs.say("summit", ev.Restated((ONE.partition("/")[2],)))
    logs.say("summit", ev.Restated(), topic=Topic("summit", ("other",)))
    assert waits(stories("a", logs.home)[0]) == ["base relay"]
    logs.restart()
    logs.say("summit", ev.Restated())
    for (story,) in stories("a", logs.home), stories("a", logs=[logs.home]):
        assert not story.waits and story.steps[-1].event == "restated"
        assert (
            "closed" in story.state and "waiting" not in story.state and "kept" not in story.state
        )


@pytest.mark.parametrize(
    ("base_s", "archive_s", "expected"),
    [(0, 0, [1, 101]), (-50, 0, [None, None]), (0, 50, [None, None]), (-2, 0, [None, 103])],
)
def test_no_time_is_given_for_a_hop_whose_clocks_disagree(logs, base_s, archive_s, expected):
    logs.say("summit", PLAN, file(b"a"))
    logs.say(*RELAYED, skew_s=base_s)
    logs.now_us += 100 * 10**6
    logs.say("archive", RECEIVED[1], RECEIPT[1], skew_s=archive_s)
    logs.say(*FREED[1])
    (story,) = stories("a", logs.home)
    assert [(hop.sender, hop.receiver) for hop in story.hops] == [
        ("summit", "base"),
        ("base", "archive"),
    ]
    assert [hop.seconds for hop in story.hops] == expected


NAMES = [b"n1/a.fits", b"n1/b.txt", b"n2/a.fits", b"a[1].fits", b'x source="', b"caf\xe9 \n.fits"]
QUERIES = {
    "*.txt": [1],
    "a*.fits": [0, 2, 3],
    "n*": [0, 1, 2],
    "o*": [],
    "n1": [0, 1],
    "/in/n2": [2],
    "/in": range(6),
    "/elsewhere/n1": [],
    "n1/*": [0, 1],
    "/out/n?/a.fits": [0, 2],
    "/in/n[12]/*.fits": [0, 2],
    "/elsewhere/n1/*": [],
    "/in/n2/a.fits": [2],
    "/in/a[1].fits": [3],
    'x source="': [4],
    b"caf\xe9 *": [5],
    "*": range(6),
    f"{4:032x}": [4],
    ONE: range(6),
    ONE.partition("/")[2]: range(6),
    shipment(5): [],
}


def test_queries_find_the_same_with_the_index_and_without(logs, monkeypatch):
    monkeypatch.setattr(word_index, "_LEAST_BYTES", 0)
    monkeypatch.setattr(word_index, "_QUIET_S", -1)
    files = [file(name, index, digest=f"{index:032x}") for index, name in enumerate(NAMES)]
    stream = logs.say("summit", PLAN, *files)
    logs.say(*RECEIPT)
    plain = {query: stories(query, logs.home) for query in QUERIES}
    assert len(list(word_index.WordIndex(logs.home).refresh())) == 2
    for query, indices in QUERIES.items():
        assert stories(query, logs.home) == plain[query]
        assert found(logs, query) == [os.fsdecode(n) for n in sorted(NAMES[i] for i in indices)]
    (listed,) = (logs.home / "index/words").glob(f"{stream.name}*")
    listed.write_bytes(b"\n/\n")
    assert found(logs, "b.txt") == []  # So the list is what spares the reading.
    listed.write_bytes(b"cut sho")
    assert found(logs, "b.txt") == ["n1/b.txt"]
    listed.write_bytes(b"\n/\n")
    logs.say("summit", file(b"late", 6))
    assert found(logs, "late") == ["late"]
    list(word_index.WordIndex(logs.home).refresh())
    assert not listed.exists() and len(os.listdir(listed.parent)) == 2 and stream.exists()


def test_a_search_that_stops_at_its_limit_still_tells_whole_stories(logs):
    logs.say("summit", PLAN, *(file(b"%02d.fits" % n, n) for n in range(30)))
    for version in range(1, 500):
        name = shipment(START_US + version)
        logs.say(
            "summit", ev.Planned(name, ("mirror",), "xxh3"), file(b"00.fits", 0, name, str(version))
        )
    first, *rest = stories("*.fits", logs.home, limit=20)
    assert len(rest) == 19 and first.steps[-1].shipment == name and len(first.steps) == 200
    assert first.state.startswith("waiting for a receipt from mirror") and "left out" in first.state


def test_a_path_in_one_inbox_is_found_among_more_namesakes_than_the_limit(logs):
    for n in range(12):
        name = shipment(START_US + n)
        logs.say("summit", file(b"a", 0, name, top=b"/out/%d/" % n))
        logs.say("archive", ev.Receipt(name, "x", b"/in/%d" % n, "m"))
    assert [story.source for story in stories("/in/11/a", logs.home, limit=2)] == ["/out/11/a"]


def test_a_file_in_a_watch_has_a_story_before_its_shipment(logs):
    out, key = logs.home / "out", keys.to_text(keys.SecretKey(b"1" * 32).public)
    config = (
        f'name = "summit"\n[peers.archive]\ndisk = true\nkey = "{key}"\n[[watch]]\ndir = "out"\n'
    )
    config += 'to = ["archive"]\nexclude = ["*.tmp"]\nsettle = "%s"\n'
    original = write(out / "night/a.fits")
    write(out / "night/a.tmp")
    for settle, kind in ("1d", "settling"), ("0s", "watch"):
        (logs.home / "xfer.toml").write_text(config % settle)
        for query in (original, "night/a.fits", "a.fits", "a.*"):
            (story,) = stories(query, logs.home)
            assert (story.path, story.state, waits(story)) == (
                "night/a.fits",
                "not sent",
                [f"summit {kind}"],
            )
    with pytest.raises(XferError, match="no watch takes"):
        stories(out / "night/a.tmp", logs.home)
    logs.note("summit", ev.Pruned("2999"))
    with pytest.raises(XferError, match="pruned"):
        stories(original, logs.home)
    read = file(b"night/a.fits", top=bytes(out) + b"/", status=status_text(original.stat()))
    logs.say("summit", PLAN, read, ev.Released(ONE, holders=HELD))
    assert waits(stories(original, logs.home)[0]) == []
    original.write_bytes(b"another version")
    assert "a newer version" in stories(original, logs.home)[0].waits[0].text
