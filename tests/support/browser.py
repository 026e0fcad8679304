"""Headless Chromium, driven over WebDriver. It can reach nothing but loopback."""

import base64
import os
import subprocess
from contextlib import contextmanager, suppress
from shutil import which

import pytest

from tests.support.service import Client, free_port
from tests.support.site import eventually

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,1000",
]
_UNREADABLE = """(() => {
  const found = [], width = document.documentElement.clientWidth, range = document.createRange();
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const node = texts.currentNode;
    const box = node.parentElement.closest("td, th, dd, li, section, body").getBoundingClientRect();
    if (node.parentElement.closest("script, .skip, .unseen")) continue;
    for (const word of node.data.matchAll(/\\w+/g)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const parts = [...range.getClientRects()];
      const outside = parts.some(part => part.left < 0 || part.right > Math.min(width, box.right + 1));
      if (outside || (parts.length > 1 && word[0].length <= 20)) found.push(word[0]);
    }
  }
  return document.documentElement.scrollWidth > width ? ["it scrolls sideways", ...found] : found;
})()"""
TAB, ENTER = "\ue004", "\ue007"


class Browser:
    def __init__(self, driver, folder):
        flags = [*_FLAGS, f"--user-data-dir={folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        wanted = {
            "goog:chromeOptions": {"binary": which("chromium"), "args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        }
        self._driver, self.session = driver, "/session"
        self.session += f"/{self._call('', {'capabilities': {'alwaysMatch': wanted}})['sessionId']}"
        self.devtools("Page.addScriptToEvaluateOnNewDocument", source="setInterval = work => window.refresh = work")

    def _call(self, path, body=None):
        reply = self._driver.request("GET" if body is None else "POST", self.session + path, body)
        assert reply.status == 200, reply.text
        return reply.json["value"]

    def open(self, client, path):
        self._call("/url", {"url": client.url.replace("//", f"//anyone:{client.token}@") + path})

    def click(self, selector):
        (element,) = self._call("/element", {"using": "css selector", "value": selector}).values()
        self._call(f"/element/{element}/click", {})

    def follow(self, selector):
        """Click a link, and wait for its page."""
        self.evaluate("window.left = true")
        self.click(selector)
        eventually(lambda: self.evaluate("!window.left && document.readyState == 'complete'"))

    def refresh(self):
        """What the page does every 30 seconds."""
        self.evaluate("window.refresh()")

    def text(self, selector="main"):
        return " ".join(" ".join(self.each(selector)).split())

    def unreadable(self):
        """The text that lies off the screen, is clipped, or is broken within a word of ordinary length."""
        return self.evaluate(_UNREADABLE)

    def resize(self, width, height=1000):
        """The window itself can't be as narrow as a phone."""
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.devtools("Emulation.setDeviceMetricsOverride", **metrics)

    def devtools(self, command, **parameters):
        return self._call("/goog/cdp/execute", {"cmd": command, "params": parameters})

    def press(self, keys):
        strokes = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        self._call("/actions", {"actions": [{"type": "key", "id": "keyboard", "actions": strokes}]})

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


@pytest.fixture(scope="session")
def started_browser(tmp_path_factory):
    if not (which("chromium") and which("chromedriver")):
        pytest.skip("chromium and chromedriver are not installed")
    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started


@pytest.fixture
def browser(started_browser):
    """Wide, and with nothing in its console."""
    started_browser.resize(1280)
    started_browser.console()
    return started_browser
