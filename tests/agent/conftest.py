import pytest

from tests.support.broker import Broker
from tests.support.browser import browser, started_browser

__all__ = ["browser", "started_browser"]


@pytest.fixture(scope="session")
def broker():
    with Broker() as running:
        yield running
