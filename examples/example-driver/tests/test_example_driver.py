import sqlite3
from contextlib import closing, contextmanager

import pytest
from example_driver import ExampleDriver

from capacity.testing import DriverSuite, Hooks, make_driver


class TestExampleDriver(DriverSuite):
    @pytest.fixture
    def driver(self, tmp_path):
        driver = make_driver(ExampleDriver, array_file=tmp_path / "array.db")
        driver.setup()
        yield driver
        driver.close()

    @pytest.fixture
    def hooks(self, tmp_path):
        @contextmanager
        def cut_off():
            away = (tmp_path / "array.db").rename(tmp_path / "away.db")
            try:
                yield
            finally:
                away.rename(tmp_path / "array.db")

        @contextmanager
        def hold_open(volume):
            with closing(sqlite3.connect(tmp_path / "array.db", isolation_level=None)) as array:
                array.execute("INSERT INTO sessions VALUES (?)", (volume.backend_name,))
                try:
                    yield
                finally:
                    array.execute("DELETE FROM sessions")

        neighbour = make_driver(ExampleDriver, array_file=tmp_path / "second.db")
        neighbour.setup()
        return Hooks(hold_open=hold_open, cut_off=cut_off, neighbours=[neighbour])
