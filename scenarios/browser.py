"""Headless Chromium, which can reach nothing but this machine's loopback."""

import os
import shutil
from typing import Any

from selenium.webdriver import Chrome, ChromeOptions, ChromeService

from scenarios.network import Network, wait_until
from xfer.observe.web.secret_url import published_url

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser(Chrome):
    def __init__(self) -> None:
        # Name both programs, or Selenium would download its own.
        browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
        if not (browser and driver):
            raise RuntimeError("install chromium and chromium-driver")
        options = ChromeOptions()
        options.binary_location = browser
        options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
        for flag in (*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
            options.add_argument(flag)
        super().__init__(options, ChromeService(driver))

    def emulate(self, width: int, height: int, scheme: str = "light") -> None:
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = {"prefers-color-scheme": scheme, "prefers-reduced-motion": "reduce"}
        media = [{"name": name, "value": value} for name, value in features.items()]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": media})

    def evaluate(self, expression: str, *arguments: object) -> Any:
        return self.execute_script(f"return {expression}", *arguments)

    def texts(self, selector: str) -> list[str]:
        found = "[...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
        return list(self.evaluate(found, selector))


def page_of(network: Network, name: str) -> str:
    """Wait for the node's page, and return its URL with the secret."""
    wait_until(lambda: published_url(network.root / name))
    return published_url(network.root / name)
