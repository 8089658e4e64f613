from bus.backoff import Backoff


def test_delays_double_from_the_first_to_the_longest():
    assert [Backoff(0.5, 3).delay_s(failures) for failures in range(6)] == [0, 0.5, 1, 2, 3, 3]


def test_delays_may_grow_by_another_factor():
    backoff = Backoff(1, 3600, factor=4)
    assert list(map(backoff.delay_s, range(8))) == [0, 1, 4, 16, 64, 256, 1024, 3600]


def test_a_huge_count_gives_the_longest_delay():
    assert Backoff(0.001, 86400).delay_s(10**30) == 86400
