"""Turn the page on and off, and move it, as the configuration says."""

from collections.abc import Callable

from bus.link.address import Address
from xfer.actions import Report
from xfer.errors import cause
from xfer.runtime.station import Station


class Page:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._address: Address | None = None
        self._stop: Callable[[], None] = lambda: None

    def serve_at(self, address: Address | None) -> None:
        """A port that is taken is no reason to move no data, so this only says so."""
        if address == self._address:
            return
        self._stop()
        self._address, self._stop = None, lambda: None
        if address is None:
            return
        from xfer.runtime.web.server import Server
        from xfer.runtime.web.site import Site

        site = Site(self._station)
        try:
            server = Server(address, site.answer, site.keep_history)
        except OSError as error:
            text = f"cannot serve the page on {address}: {cause(error)}. Change `web`, and reload."
        else:
            self._address, self._stop = address, server.stop
            public = "" if server.is_local else ", open to anyone who can reach it"
            text = f"the page is at http://{server.address}/{public}"
        self._station.on_report(Report("note", text))
