from xfer.observe.status.snapshot import Backlog, QueueStatus, Snapshot
from xfer.observe.web.backlog_chart import BacklogChart


def snapshot(time_s, sinks=1):
    queues = [QueueStatus(o, f"s{n}", Backlog(1, n + 1)) for o in "ab" for n in range(sinks)]
    return Snapshot("here", time_s * 10**6, queues=queues)


def test_each_span_covers_what_its_title_says_and_ends_at_the_present():
    backlog = BacklogChart()
    for time_s in range(0, 100_001, 5):
        backlog.add(snapshot(time_s))
    times = [[sample.time_s for sample in span["samples"]] for span in backlog.spans]
    assert [(each[-1], round((each[-1] - each[0]) / 900)) for each in times] == [
        (100_000, 1),
        (100_000, 96),
    ]
    backlog.add(snapshot(99_900))
    for span in backlog.spans:
        assert max(sample.time_s for sample in span["samples"]) == 99_900


def test_a_sample_of_many_sinks_is_small_and_loses_no_byte():
    backlog = BacklogChart()
    backlog.add(snapshot(0, sinks=200))
    (sample,) = backlog.spans[0]["samples"]
    assert (len(sample.waiting), sample.waiting["s199"]) == (6, 400)
    assert sum(sample.waiting.values()) == 200 * 201
