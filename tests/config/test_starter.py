import pytest

from capacity import config
from capacity.config.starter import init
from capacity.errors import ConfigError, Conflict
from capacity.units import GIB


def test_starter_has_two_capped_private_pools_and_no_oversubscription(tmp_path):
    path = init(tmp_path / "new")
    found = {
        name: (
            each.load_error,
            each.conf.path,
            each.conf.thin_provisioning,
            each.settings.cap_bytes,
            each.settings.ratio,
        )
        for name, each in config.load(path).backends.items()
    }
    assert found == {
        "fast": (None, f"{tmp_path}/new/pools/fast", False, 5 * GIB, 1),
        "bulk": (None, f"{tmp_path}/new/pools/bulk", True, 10 * GIB, 1),
    }
    modes = {each.name: each.stat().st_mode & 0o777 for each in tmp_path.rglob("*")}
    assert modes == {"new": 0o700, "pools": 0o700, "fast": 0o700, "bulk": 0o700, "capacity.conf": 0o600}


def test_existing_file_is_left_alone(path):
    path.write_text("mine")
    with pytest.raises(Conflict, match="exists already"):
        init(path.parent)
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "mine")


def test_folder_that_cannot_be_made_is_named_and_leaves_no_configuration(path):
    (path.parent / "pools").write_text("mine")
    with pytest.raises(ConfigError, match="pools: can't be made"):
        init(path.parent)
    assert not path.exists()
