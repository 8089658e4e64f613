"""Turn the page on and off, and move it, as the configuration says."""

from collections.abc import Callable

from bus.link.address import Address
from xfer.base.actions import Report
from xfer.base.errors import explain
from xfer.observe.web import secret_url
from xfer.runtime.node_runtime import NodeRuntime


class PageService:
    def __init__(self, runtime: NodeRuntime) -> None:
        self._runtime = runtime
        self._address: Address | None = None
        self._stop: Callable[[], None] = lambda: None
        secret_url.withdraw_url(runtime.home.path)  # An earlier run may have served the page.

    def serve_at(self, address: Address | None) -> None:
        """A port that is taken is no reason to move no data, so this only says so."""
        if address == self._address:
            return
        self._stop()
        self._address, self._stop = None, lambda: None
        secret_url.withdraw_url(self._runtime.home.path)
        if address is None:
            return
        try:
            text = self._start(address)
        except OSError as error:
            fix = "Mend that" if error.filename else "Change `web`"
            text = f"cannot serve the page on {address}: {explain(error)}. {fix}, and reload."
        self._runtime.on_report(Report("note", text))

    def _start(self, address: Address) -> str:
        """Return what to tell the operator. Others may read that, so it lacks the secret."""
        from xfer.observe.web.handlers import PageHandlers
        from xfer.observe.web.http_server import HttpServer

        home = self._runtime.home.path
        secret = secret_url.new_secret()
        site = PageHandlers(self._runtime, secret)
        server = HttpServer(address, site.answer, site.keep_history)
        try:
            secret_url.publish_url(home, f"http://{server.address}/{secret}/")
        except OSError:
            server.stop()
            raise
        self._address, self._stop = address, server.stop
        public = "" if server.is_local else ", to other hosts too and without TLS"
        return f"the page is on {server.address}{public}. `xfer status` prints its address."
