from tests.api.conftest import api, serve
from tests.support.browser import browser, started_browser

__all__ = ["api", "browser", "serve", "started_browser"]
