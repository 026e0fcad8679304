import os

import pytest

from tests.support.databases import MariaDB, PostgreSQL
from tests.support.site import Site


def _on_server(name, *marks):
    # One worker runs all the tests of a server, so that it is started once.
    return pytest.param(name, marks=[pytest.mark.servers, pytest.mark.xdist_group(name), *marks])


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture
def site(tmp_path):
    """On SQLite."""
    made = Site(tmp_path)
    yield made
    made.close()


@pytest.fixture(params=["sqlite", _on_server("postgresql"), _on_server("mariadb", pytest.mark.slow)])
def any_site(request, site):
    """On each of the three databases."""
    if request.param != "sqlite":
        site.url = request.getfixturevalue(request.param).new_database()
    return site


def pytest_collection_modifyitems(items):
    # The slow ones first, so that no worker is left with one at the end.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    for item in items:
        if item.get_closest_marker("slow") and not os.environ.get("CAPACITY_SLOW_TESTS"):
            item.add_marker(pytest.mark.skip("takes minutes; set CAPACITY_SLOW_TESTS=1"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CAPACITY_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"no test may be skipped here: {report.longrepr}"
    return report
