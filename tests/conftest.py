import gc
import os
import signal

import pytest

from tests.support.databases import MariaDB, PostgreSQL, on_server
from tests.support.site import Site


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def empty_ledger(tmp_path_factory):
    made = Site(tmp_path_factory.mktemp("empty"))
    made.start(a=1).close()
    return made.folder / "state" / "ledger.db"


@pytest.fixture
def site(tmp_path, empty_ledger):
    """On SQLite."""
    made = Site(tmp_path, empty_ledger=empty_ledger)
    yield made
    made.close()


@pytest.fixture(params=["sqlite", *(on_server(name, pytest.mark.slow) for name in ("postgresql", "mariadb"))])
def any_site(request, site):
    """On each of the three databases."""
    if request.param != "sqlite":
        site.url = request.getfixturevalue(request.param).new_database()
    return site


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and the processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    # Or each full collection would search all the modules that the tests have imported.
    gc.freeze()
    if os.environ.get("CAPACITY_SLOW_TESTS") != "all":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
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
