"""Files that cannot fit an inbox delay no others, and cost no payload while they wait."""

import os

import pytest

from scenarios.proxy import UP
from tests.support import MIB, wait_until


@pytest.mark.parametrize(
    ("scenario", "last_hop"), [("single-hop", "summit"), ("relay-chain", "city")]
)
def test_f46_files_that_cannot_fit_wait_without_payload(site, small_disk, scenario, last_hop):
    inbox, net = small_disk("inbox", "300m"), site(scenario)
    with open(inbox / "ballast", "wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, 294 * MIB)
    net.edit("archive", 'dir = "in"', f'dir = "{inbox}"')
    proxy = net.proxy(last_hop, 7001 if last_hop == "summit" else 7002)
    sizes = [9 * MIB] * 16 + [7 * MIB] * 4  # The last four travel in one packet each.
    files = {f"large{n}": net.put(f"summit/out/large{n}", size) for n, size in enumerate(sizes)}
    net.start()
    net.await_said("archive", "No space left on device")

    def has_asked_again():
        logs = (net.root / "summit/log").rglob("*.log")
        return sum(log.read_text().count(" summit asked ") for log in logs) >= 2 * len(sizes)

    wait_until(has_asked_again, 30, pause_s=0.2)
    files |= {f"small{n}": net.put(f"summit/out/small{n}", 100) for n in range(5)}
    wait_until(lambda: len(list(inbox.glob("small*"))) == 5, 30)
    assert proxy.passed[UP] < sum(sizes) * 2 // 3

    (inbox / "ballast").unlink()
    net.await_files("summit/out", 0)
    assert net.held(inbox) == files
