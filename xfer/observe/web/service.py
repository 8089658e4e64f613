"""Turn the page on and off, and move it, as the configuration says."""

from collections.abc import Callable
from pathlib import Path

from bus.link.address import Address
from xfer.base.actions import Report
from xfer.base.errors import explain
from xfer.observe.status.collector import StatusCollector
from xfer.observe.web import secret_url


class PageService:
    """Owns the page's HTTP server, while there is one."""

    def __init__(
        self,
        *,
        home: Path,
        collector: StatusCollector,
        on_cores_thread: Callable[[Callable[[], None]], None],
        on_report: Callable[[Report], None],
    ) -> None:
        self._home, self._collector = home, collector
        self._on_cores_thread, self._on_report = on_cores_thread, on_report
        self._address: Address | None = None
        self._stop: Callable[[], None] = lambda: None
        secret_url.withdraw_url(home)  # An earlier run may have served the page.

    def serve_at(self, address: Address | None) -> None:
        """A failure is only reported, because the node can move files without its page."""
        if address == self._address:
            return
        self._stop()
        self._address, self._stop = None, lambda: None
        secret_url.withdraw_url(self._home)
        if address is None:
            return
        try:
            text = self._start(address)
        except OSError as error:
            fix = "Mend that" if error.filename else "Change `web`"
            text = f"cannot serve the page on {address}: {explain(error)}. {fix}, and reload."
        self._on_report(Report("note", text))

    def _start(self, address: Address) -> str:
        """Return what to tell the operator. Others may read that text, so it lacks the secret."""
        from xfer.observe.web.handlers import PageHandlers
        from xfer.observe.web.http_server import HttpServer

        site = PageHandlers(self._home, self._collector, self._on_cores_thread)
        server = HttpServer(address, site.answer, site.keep_history)
        try:
            secret_url.publish_url(self._home, f"http://{server.address}/{site.secret}/")
        except OSError:
            server.stop()
            raise
        self._address, self._stop = address, server.stop
        public = "" if server.is_local else ", to other hosts too and without TLS"
        return f"the page is on {server.address}{public}. `xfer status` prints its address."
