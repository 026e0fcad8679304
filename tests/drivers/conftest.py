import pytest

from tests.support.lvm import loop_group


@pytest.fixture
def lvm(tmp_path):
    with loop_group(tmp_path, disk_mb=(516, 516)) as lvm:
        yield lvm
