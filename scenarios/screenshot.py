"""Take the README's picture of the page, at the origin of the `two-sinks` network.

Files arrive faster than the link to the relay carries them, and one of the sinks goes down.
"""

import os
import tempfile
import time
from pathlib import Path

from scenarios.browser import Browser, page_of
from scenarios.network import Network, configurations, wait_until

PICTURE = Path(__file__).parents[1] / "docs" / "page.png"
_FRAMES = 60


def start(network: Network) -> None:
    # A finding about the disk would name a path of this machine.
    check = "\n[check]\ndisk_used = false\ndisk_full_in = false\n"
    network.configure("summit", f"web = 0\n{network.texts['summit']}{check}")
    network.proxy("summit", 7001, bytes_per_s=4e6)
    network.start()


def observe(network: Network) -> None:
    (night := network.root / "summit/out/night1").mkdir()
    for number in range(_FRAMES):
        if number == _FRAMES * 2 // 3:
            network.stop("mirror")
        is_quiet = _FRAMES // 4 < number < _FRAMES // 2
        (draft := network.root / "draft").write_bytes(os.urandom(10**6 if is_quiet else 5 * 10**6))
        draft.rename(night / f"frame{number:03d}.fits")
        time.sleep(1)


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="xfer-") as scratch,
        Network(Path(scratch), configurations("two-sinks")) as network,
        Browser() as browser,
    ):
        start(network)
        browser.emulate(1200, 800)
        browser.get(page_of(network, "summit"))
        observe(network)
        wait_until(lambda: browser.texts("#map .rate"))
        # The picture ends below the map and the chart. Further down are this machine's paths.
        bottom = browser.evaluate("document.getElementById('map').getBoundingClientRect().bottom")
        browser.emulate(1200, round(bottom) + 13)
        browser.save_screenshot(PICTURE)


if __name__ == "__main__":
    main()
