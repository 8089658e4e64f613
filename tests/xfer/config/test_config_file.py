import datetime

import pytest
from msgspec import structs

from bus import keys, release_rules
from bus.keys import SecretKey
from xfer.base.errors import BadConfig
from xfer.config import config_file

A, B, C = (keys.to_text(SecretKey(bytes([n]) * 32).public) for n in range(3))
SOUND = f"""name = "summit"
listen = "0.0.0.0:7337"

[peers.base]
key = "{A}"
address = "base.example.org:7337"
rate = "08:00,2M 18:00,unlimited"
split = "256KiB"

[peers.archive]
key = "{B}"
via = ["base"]

[[watch]]
dir = "/data/out"
to = ["archive", "base"]
settle = "5s"
after = {{ delete = "2d" }}
release = "archive or base"
priority = 5
order = "oldest"

[[inbox]]
dir = "/data/in/{{from}}"
from = ["archive", "summit"]
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "xfer.toml").write_bytes(text.encode(encoding))
        return structs.replace(config_file.load(tmp_path / "xfer.toml"), text="")

    return load


def test_every_key_is_read(load):
    config = load(SOUND)
    (watch,) = config.watches
    assert (config.peers["base"].split, config.peers["archive"].via) == (262144, ("base",))
    assert (watch.dir, watch.settle_s, watch.delete_after_s) == (b"/data/out", 5, 172800)
    assert watch.rule.holds({"base"}) and str(config.inboxes["archive"].dir) == "/data/in/archive"


def test_the_log_is_kept_for_over_a_year_unless_a_time_with_a_unit_is_given(load):
    kept = [
        load(line + SOUND).keep_log_s
        for line in ("", 'keep_log = "2d"\n', 'keep_log = "Forever"\n')
    ]
    assert kept == [400 * 86400, 2 * 86400, None]
    for value in ("90", '"90"', '"0d"', '"never"', '""', "true"):
        with pytest.raises(BadConfig, match="keep_log"):
            load(f"keep_log = {value}\n{SOUND}")


def test_a_file_as_people_save_it_means_the_same(load):
    typed = (
        SOUND.replace(A, f" {A.upper()} ").replace('"oldest"', '"Oldest"').replace('"5s"', '"5 S"')
    )
    typed = typed.replace('["base"]', '"base"').replace(" or ", " OR ").replace(",2M", ", 2MB")
    assert load(typed.replace("\n", "  \r\n\r\n"), "utf-8-sig") == load(SOUND)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("settle", "setle", "line 17, [[watch]], setle: unknown key. Did you mean `settle`?"),
        (
            "address",
            "Address",
            "line 6, [peers.base], Address: unknown key. Did you mean `address`?",
        ),
        ("[[watch]]", "[watch]", "line 14, watch: write it as [[watch]], with double brackets"),
        (
            '"5s"',
            '"soon"',
            "line 17, [[watch]], settle: 'soon' is not a duration. Write it like 10s",
        ),
        (
            '["archive", "base"]',
            '["archve", "base"]',
            "not listed under [peers]. Did you mean `archive`?",
        ),
        ('["archive", "base"]', "[]", "the list is empty"),
        ("archive or base", "archive or", "is not a rule"),
        ("archive or base", "archive or mirror", "'mirror' is not in `to`"),
        ("archive or base", "3 of (archive, base)", "from 1 to 2"),
        ("archive or base", "0 of (archive, base)", "from 1 to 2"),
        ("archive or base", "2 of (base, base)", "twice"),
        ("priority = 5", "priority = 10", "from 0 to 9"),
        ("priority = 5", 'spool = "1G"', "belongs at the top"),
        ('delete = "2d"', 'move = "/data/out/sent"', "would be shipped again"),
        ('delete = "2d"', "delete = true", "after: True is not"),
        ("08:00,2M", "25:00,2M", "is not a step"),
        ("2M", "2Mbit", "not a number of bytes"),
        ("unlimited", "unlimited Mars/Olympus", "not a time zone"),
        ('"256KiB"', '"1"', "from 4KiB to 8MiB"),
        (B, A, "base has that key"),
        (B, "…", "line 11, [peers.archive], key: that is not a public key"),
        (f'key = "{B}"', "", "line 10, [peers.archive]: `key` is missing"),
        ('via = ["base"]', 'via = ["archive"]', "leads through itself"),
        ("{from}", "{origin}", "the only placeholder"),
        ('name = "summit"', "name = summit", "line 1"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_a_fix(load, old, new, said):
    with pytest.raises(BadConfig) as caught:
        load(SOUND.replace(old, new, 1))
    assert said in caught.value.mistakes[0]


def test_a_sink_that_nothing_can_reach_is_a_mistake(load):
    with pytest.raises(BadConfig, match="no route to it"):
        load(SOUND.replace('via = ["base"]', "").replace("listen", "#"))


@pytest.mark.parametrize(
    ("zone", "hour", "rate"),
    [
        ("", 7, None),
        ("", 8, 2_000_000),
        ("", 18, None),
        (" Etc/GMT+3", 8, None),
        (" Etc/GMT+3", 20, 2_000_000),
    ],
)
def test_a_timetable_runs_round_the_clock_in_its_zone(load, zone, hour, rate):
    timetable = load(SOUND.replace("unlimited", f"unlimited{zone}")).peers["base"].rate
    now = datetime.datetime(2027, 1, 1, hour, tzinfo=datetime.UTC)
    assert timetable.rate_at(int(now.timestamp()) * 10**6) == rate


@pytest.mark.parametrize(
    ("text", "enough"),
    [
        ("a and (b or c)", {"ab", "ac", "abc"}),
        ("a and b or c", {"ab", "c", "ac", "bc", "abc"}),
        ("2 of (a, b, c)", {"ab", "ac", "bc", "abc"}),
        ("b", {"b", "ab", "bc", "abc"}),
    ],
)
def test_a_rule_holds_for_just_the_right_sinks(text, enough):
    rule = release_rules.parse(text)
    assert {s for s in ("", "a", "b", "c", "ab", "ac", "bc", "abc") if rule.holds(set(s))} == enough
