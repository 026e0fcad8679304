import pytest
from example_driver import ExampleDriver

from capacity.testing import DriverSuite, make_driver


class TestExampleDriver(DriverSuite):
    @pytest.fixture
    def driver(self, tmp_path):
        driver = make_driver(ExampleDriver, array_file=tmp_path / "array.db")
        driver.setup()
        yield driver
        driver.close()
