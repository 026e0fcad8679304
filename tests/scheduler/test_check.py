import os
import subprocess
import sys
from pathlib import Path

import pytest

from capacity import config, plugins, scheduler
from capacity.config import placement_rules
from capacity.errors import ConfigError
from capacity.scheduler.engine import Scheduler
from tests.scheduler.pools import ask, pool


def load(folder, default="", backend="", more=""):
    path = folder / "capacity.conf"
    path.write_text(f"[DEFAULT]\nenabled_backends = a\n{default}\n[a]\nvolume_driver = simulated\n{backend}\n{more}\n")
    loaded = config.load(path)
    placement_rules.check(loaded)
    return loaded


def choice(loaded, request):
    state = pool("a", 5000)._replace(settings=loaded.backends["a"].settings)
    return Scheduler([state]).decide(request, loaded.policy_for(request.tenant)).pool


@pytest.mark.parametrize(
    ("line", "passes", "fails"),
    [
        ('filter_function = "volume.size <= 2000 and capabilities.utilization < 80"', ask(2000), ask(2001)),
        (
            "filter_function = (volume.size + stats.allocated_capacity_gb) < (0.5 * stats.total_capacity_gb)",
            ask(2499),
            ask(2500),
        ),
        ('filter_function = volume.project_id == "proj-blue"', ask(1, tenant="proj-blue"), ask(1)),
        ('goodness_function = "(capabilities.total_volumes < 400) ? 90 : 20"', ask(1), ask(5001)),
        (
            'extra_capabilities = {"tier": "gold"}',
            ask(1, extra_specs={"tier": "gold"}),
            ask(1, extra_specs={"tier": "tin"}),
        ),
    ],
)
def test_rules_pasted_from_cinder_work(tmp_path, line, passes, fails):
    filters = "scheduler_default_filters = AvailabilityZoneFilter,CapacityFilter,CapabilitiesFilter,DriverFilter"
    loaded = load(tmp_path, filters, line)
    assert (choice(loaded, passes), choice(loaded, fails)) == ("a", None)


def test_cinders_class_names_are_accepted(tmp_path):
    loaded = load(
        tmp_path,
        "scheduler_default_filters = RetryFilter, SameBackendFilter, DifferentBackendFilter, "
        "cinder.scheduler.filters.capabilities_filter.CapabilitiesFilter\n"
        "scheduler_default_weighers = cinder.scheduler.weights.capacity.CapacityWeigher, ChanceWeigher",
    )
    assert (choice(loaded, ask(1)), choice(loaded, ask(1, extra_specs={"tier": "gold"}))) == ("a", None)


@pytest.mark.parametrize(("kind", "base"), [("filters", scheduler.Filter), ("weighers", scheduler.Weigher)])
def test_the_built_in_plugins_have_entry_points(kind, base):
    names = plugins.names(f"capacity.{kind}")
    assert len(names) >= 5
    assert [plugins.load(f"capacity.{kind}", name, base).__name__ for name in names] == names


def test_a_plugin_of_another_package_is_found_by_its_entry_point(tmp_path):
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[capacity.filters]\nOwner = tests.scheduler.plugins:OwnerFilter\n")
    code = f"""
import sys; sys.path.append({str(tmp_path)!r})
from capacity.model import Policy
from capacity.scheduler.engine import Scheduler
from tests.scheduler.pools import ask, pool
print(Scheduler().judge(ask(1), Policy("p", ("Owner",)), pool("a", capabilities={{"owner": "blue"}})).reason)
"""
    assert python(code, XDG_CACHE_HOME=str(tmp_path)) == "belongs to blue"


@pytest.mark.parametrize(
    ("part", "text", "message"),
    [
        (
            "default",
            "scheduler_default_filters = CapcityFilter",
            "line 3.*scheduler_default_filters.*mean CapacityFilter",
        ),
        ("default", "scheduler_default_weighers = Nope", "line 3.*scheduler_default_weighers.*unknown weigher"),
        ("backend", "filter_function = volume.size <", r"line 6.*\[a\] filter_function.*ends too soon"),
        ("more", "[backend_defaults]\ngoodness_function = stats.x", r"line 8.*backend_defaults.*no stats.x"),
        ("more", "[policy:Gold]\nfilters = JsonFilter", r"line 8.*policy:Gold\] filters.*unknown filter"),
        ("more", "[policy:g]\nfilters = tests.scheduler.plugins.MisspeltFilter", "line 8.*reads must be"),
        ("more", "[policy:g]\nweighers = tests.scheduler.plugins.UnstartableWeigher", "line 8.*no licence"),
        ("more", "[policy:g]\nweighers = tests.scheduler.plugins.OwnerFilter", "line 8.*not a subclass of Weigher"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, part, text, message):
    with pytest.raises(ConfigError, match=f"capacity.conf.*{message}"):
        load(tmp_path, **{part: text})


def test_checking_a_plain_configuration_loads_neither_numpy_nor_lark(tmp_path):
    code = f"""
import sys
from capacity import config
from capacity.config import placement_rules
placement_rules.check(config.load({str(load(tmp_path).path)!r}))
print([name for name in ("numpy", "lark") if name in sys.modules])
"""
    assert python(code) == "[]"


def python(code, **env):
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, "-c", code], cwd=root, env=os.environ | env, text=True).strip()
