"""Turn the page on and off, and move it, as the configuration says."""

from collections.abc import Callable

from bus.link.address import Address
from xfer.actions import Report
from xfer.errors import explain
from xfer.runtime.station import Station
from xfer.runtime.web import access


class Page:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._address: Address | None = None
        self._stop: Callable[[], None] = lambda: None
        access.withdraw_url(station.home.path)  # An earlier run may have served the page.

    def serve_at(self, address: Address | None) -> None:
        """A port that is taken is no reason to move no data, so this only says so."""
        if address == self._address:
            return
        self._stop()
        self._address, self._stop = None, lambda: None
        access.withdraw_url(self._station.home.path)
        if address is None:
            return
        try:
            text = self._start(address)
        except OSError as error:
            fix = "Mend that" if error.filename else "Change `web`"
            text = f"cannot serve the page on {address}: {explain(error)}. {fix}, and reload."
        self._station.on_report(Report("note", text))

    def _start(self, address: Address) -> str:
        """Return what to tell the operator. Others may read that, so it lacks the secret."""
        from xfer.runtime.web.server import Server
        from xfer.runtime.web.site import Site

        home = self._station.home.path
        secret = access.new_secret()
        site = Site(self._station, secret)
        server = Server(address, site.answer, site.keep_history)
        try:
            access.publish_url(home, f"http://{server.address}/{secret}/")
        except OSError:
            server.stop()
            raise
        self._address, self._stop = address, server.stop
        public = "" if server.is_local else ", to other hosts too and without TLS"
        return f"the page is on {server.address}{public}. `xfer status` prints its address."
