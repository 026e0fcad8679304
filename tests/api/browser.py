"""Headless Chromium, driven over WebDriver. It can reach nothing but loopback."""

import base64
import os
import subprocess
from contextlib import contextmanager, suppress
from shutil import which

from tests.support.service import Client, free_port
from tests.support.site import eventually

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,1000",
]


class Browser:
    def __init__(self, driver, folder):
        flags = [*_FLAGS, f"--user-data-dir={folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        wanted = {
            "goog:chromeOptions": {"binary": which("chromium"), "args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        }
        self._driver, self.session = driver, "/session"
        self.session += f"/{self._call('', {'capabilities': {'alwaysMatch': wanted}})['sessionId']}"

    def _call(self, path, body=None):
        reply = self._driver.request("GET" if body is None else "POST", self.session + path, body)
        assert reply.status == 200, reply.text
        return reply.json["value"]

    def open(self, client, path):
        self._call("/url", {"url": client.url.replace("//", f"//anyone:{client.token}@") + path})

    def click(self, selector):
        (element,) = self._call("/element", {"using": "css selector", "value": selector}).values()
        self._call(f"/element/{element}/click", {})

    def evaluate(self, expression, *arguments):
        return self._call("/execute/sync", {"script": f"return {expression}", "args": arguments})

    def each(self, selector, expression="e.innerText"):
        return self.evaluate(f"[...document.querySelectorAll(arguments[0])].map(e => {expression})", selector)

    def console(self):
        """Its messages since the last call: anything that was blocked, or failed to load."""
        return self._call("/se/log", {"type": "browser"})

    def screenshot(self):
        return base64.b64decode(self._call("/screenshot"))


@contextmanager
def chromium(folder):
    port = free_port()
    driver = Client(f"http://127.0.0.1:{port}")

    def ready():
        with suppress(*Client.UNREACHABLE):
            return driver.get("/status").json["value"]["ready"]

    with subprocess.Popen(["chromedriver", f"--port={port}", "--silent"]) as process:
        try:
            eventually(ready)
            browser = Browser(driver, folder)
            try:
                yield browser
            finally:
                driver.delete(browser.session)
        finally:
            process.terminate()
