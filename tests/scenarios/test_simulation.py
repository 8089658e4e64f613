import pytest

from scenarios.simulation import simulate
from xfer.source import freeing


@pytest.mark.parametrize("seed", range(60))
def test_the_promises_hold_through_cuts_kills_and_rewrites(seed):
    simulate(seed)


def test_a_seed_replays_exactly():
    histories = [(simulate(seed), simulate(seed)) for seed in range(4)]
    assert all(first == second for first, second in histories)
    assert any(first for first, _ in histories)


def test_it_catches_an_origin_that_deletes_without_looking(monkeypatch):
    def blindly(self, directory, name, *_):
        freeing.os.unlink(name, dir_fd=directory)

    monkeypatch.setattr(freeing.Freer, "_delete_file", blindly)
    with pytest.raises(AssertionError, match="is lost"):
        for seed in range(200):
            simulate(seed)
