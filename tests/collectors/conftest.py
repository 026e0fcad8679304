import time

import pytest

from capacity import config
from capacity.collectors.base import Upkeep
from capacity.collectors.runner import Collectors


def until(condition, timeout_s=30):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(0.01)


def write_config(folder, sections):
    """A configuration with these collectors enabled, as {name: options}."""
    lines = ["[DEFAULT]", "enabled_backends = a", f"enabled_collectors = {', '.join(sections)}"]
    lines += ["[a]", "volume_driver = simulated", "total_capacity_gb = 100"]
    for name, options in sections.items():
        lines += [f"[collector:{name}]", *(f"{key} = {value}" for key, value in options.items())]
    path = folder / "capacity.conf"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def collectors(tmp_path):
    made = []

    def make(sections, refresh=list, reconcile=list):
        made.append(Collectors(config.load(write_config(tmp_path, sections)), Upkeep(refresh, reconcile)))
        return made[-1]

    yield make
    for each in made:
        each.close()
