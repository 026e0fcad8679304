from fractions import Fraction

import mock
import pytest

from capacity import plugins
from capacity.model import PoolSettings
from capacity.units import GIB
from tests.config import plugins as drivers
from tests.config.conftest import ARRAY, one_backend


def backends(**drivers):
    sections = "".join(f"[{name}]\nvolume_driver = {driver}\n" for name, driver in drivers.items())
    return f"[DEFAULT]\nenabled_backends = {','.join(drivers)}\n{sections}"


def test_backend_is_by_default_thick_unreserved_and_not_oversubscribed(load):
    backend = load(one_backend()).backends["fast"]
    assert (backend.driver, backend.load_error, backend.host) == (drivers.Array, None, None)
    assert backend.settings == PoolSettings(volume_backend_name="fast")
    assert (backend.conf.thin_provisioning, backend.conf.report_interval, backend.conf.report_timeout) == (
        False,
        60,
        30,
    )


def test_settings_are_exact(load):
    text = one_backend(
        "total_capacity_gb = 2.5\nreserved_percentage = 0.1\nmax_over_subscription_ratio = 1.1\n"
        "volume_backend_name = ssd\nbackend_availability_zone = east\n"
        "total_iops = 5000\ntotal_throughput_mbps = 400\nmax_volumes = 7"
    )
    assert load(text).backends["fast"].settings == PoolSettings(
        cap_bytes=5 * GIB // 2,
        reserved_percentage=Fraction(1, 10),
        ratio=Fraction(11, 10),
        availability_zone="east",
        volume_backend_name="ssd",
        total_iops=5000,
        total_throughput_mbps=400,
        max_volumes=7,
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("reserved_percentag = 20", "unknown option; did you mean reserved_percentage?"),
        ("pasword = x", "unknown option; did you mean password?"),
        ("claim_lease = 5", "unknown option; it belongs in [DEFAULT]"),
        ("max_over_subscription_ratio = auto", "give a number"),
        ("max_over_subscription_ratio = 0.5", "from 1 to"),
        ("max_over_subscription_ratio = 1e999999999", "not a number"),
        ("reserved_percentage = 101", "from 0 to 100"),
        ("reserved_percentage = nan", "not a number"),
        ("total_capacity_gb = inf", "not a number"),
        ("total_capacity_gb = 0", "greater than"),
        ("delay = nan", "not a number"),
        ("report_timeout = 1801", "1800"),
        ("max_volumes = 1.5", "not a whole number"),
        ("thin_provisioning = maybe", "true or false"),
        ("mode = fast", "quick, safe"),
        ("backend_host = a@b", "can't hold '@'"),
        ("extra_capabilities = tier:gold", "JSON object"),
        ("extra_capabilities = [1]", "JSON object"),
        ('extra_capabilities = {"a": NaN}', "JSON object"),
        ('extra_capabilities = {"a": 1, "a": 2}', "given twice"),
        pytest.param("extra_capabilities = " + '{"a":' * 500 + "1" + "}" * 500, "JSON object", id="deep"),
    ],
)
def test_bad_option_is_refused_with_its_place_and_cause(refusal, line, cause):
    message = refusal(one_backend(line))
    assert message.startswith(f"line 6: [fast] {line.split()[0]}: ")
    assert cause in message


def test_defaults_reach_common_and_driver_options_but_an_own_zero_or_false_wins(load):
    config = load(
        "[DEFAULT]\nenabled_backends = a, b\n"
        f"[backend_defaults]\nvolume_driver = {ARRAY}\nreserved_percentage = 20\nthin_provisioning = true\ndelay = 3\n"
        "[a]\n[b]\nreserved_percentage = 0\nthin_provisioning = false\ndelay = 0\n"
    )
    found = [
        (each.settings.reserved_percentage, each.conf.thin_provisioning, each.conf.delay)
        for each in config.backends.values()
    ]
    assert found == [(20, True, 3), (0, False, 0)]


def test_inherited_option_is_placed_where_it_was_written(load, path):
    config = load(one_backend(rest="[backend_defaults]\nfilter_function = 1"))
    assert config.place("fast", "filter_function") == f"{path}, line 8: [backend_defaults] filter_function"


def test_defaults_are_checked_even_where_every_backend_overrides_them(refusal):
    text = one_backend("reserved_percentage = 1", rest="[backend_defaults]\nreserved_percentage = 200")
    assert refusal(text).startswith("line 8: [backend_defaults] reserved_percentage: ")


def test_default_of_a_driver_that_is_not_enabled_is_allowed_but_a_misspelling_is_not(load, refusal):
    spare = "[spare]\nvolume_driver = not.imported.Driver\n"
    text = one_backend("path = .", driver="file", rest=f"{spare}[backend_defaults]\nvolume_group = x")
    assert list(load(text).backends) == ["fast"]
    assert "rbd_user: unknown option" in refusal(one_backend(rest="[backend_defaults]\nrbd_user = x"))
    assert "mean reserved_percentage?" in refusal(one_backend(rest=f"{spare}[backend_defaults]\nreserve_percentage=1"))


def test_option_declared_as_multiple_may_be_repeated(load):
    assert load(one_backend("portal = a\nportal = b")).backends["fast"].conf.portal == ["a", "b"]


def test_driver_may_redeclare_a_common_option_within_the_common_bounds(load, refusal):
    driver = "tests.config.plugins.Redeclaring"
    backend = load(one_backend(driver=driver)).backends["fast"]
    assert (backend.conf.thin_provisioning, backend.conf.report_interval) == (True, 60)
    assert (backend.conf.max_over_subscription_ratio, backend.settings.ratio) == (1.1, Fraction(11, 10))
    assert "from 1 to" in refusal(one_backend("max_over_subscription_ratio = 0.5", driver=driver))


def test_required_driver_option_is_named(refusal):
    assert refusal(one_backend(driver="tests.config.plugins.Remote")) == "line 4: [fast] address: is required"


def test_driver_that_reports_no_capacity_needs_a_total(load, refusal):
    driver = "tests.config.plugins.Silent"
    assert refusal(one_backend(driver=driver)).startswith("line 4: [fast] total_capacity_gb: is required")
    assert load(one_backend("total_capacity_gb = 1", driver=driver)).backends["fast"].settings.cap_bytes == GIB


@pytest.mark.parametrize(
    ("driver", "cause"),
    [
        ("broken_driver.Driver", "RuntimeError: no vendor library"),
        ("fiel", "did you mean file?"),
        ("pathlib.Path", "not a subclass of BaseDriver"),
        ("tests.config.plugins.BadOptions", "options must be a list"),
    ],
)
def test_driver_that_cannot_be_imported_takes_down_only_its_backend(load, path, monkeypatch, driver, cause):
    (path.parent / "broken_driver.py").write_text("raise RuntimeError('no vendor library')")
    monkeypatch.syspath_prepend(path.parent)
    found = load(backends(a=ARRAY, b=ARRAY, c=driver) + "its_own_option = 1").backends
    assert [backend.driver for backend in found.values()] == [drivers.Array, drivers.Array, None]
    assert found["c"].load_error.startswith(f"{path}, line 8: [c] volume_driver: ")
    assert cause in found["c"].load_error


def test_installed_driver_may_be_named_in_upper_case(load):
    assert load(one_backend("path = .", driver="File")).backends["fast"].driver.__name__ == "FileDriver"


def test_file_with_only_unknown_drivers_is_refused(refusal):
    assert refusal(backends(a="fiel", b="x")) == "line 4: [a] volume_driver: unknown driver 'fiel'; did you mean file?"


def test_only_enabled_drivers_are_looked_up_and_each_once(load):
    text = backends(**{f"b{n}": ARRAY for n in range(50)}) + "[spare]\nvolume_driver = other.Driver\nanything = 1"
    with mock.patch.object(plugins, "load", wraps=plugins.load) as spy:
        assert len(load(text).backends) == 50
    assert [call.args[1] for call in spy.call_args_list if call.args[0] == "capacity.drivers"] == [ARRAY]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (one_backend().replace("= fast", "= fats"), "there is no section [fats]; did you mean fast?"),
        (one_backend().replace("= fast", "= fast bulk"), "put commas between the names"),
        (one_backend().replace("= fast", "= fast\n  bulk"), "with commas between them"),
        (backends(**{"a#b": ARRAY}), "can't hold '#'"),
        (backends(**{"a*": ARRAY}), "can't hold '*'"),
        (backends(**{"policy:a": ARRAY}), "has another meaning"),
    ],
)
def test_bad_backend_name_is_refused(refusal, text, message):
    assert refusal(text).startswith("line 2: [DEFAULT] enabled_backends: ")
    assert message in refusal(text)


def test_missing_or_misspelt_volume_driver_is_named(refusal):
    assert refusal(one_backend(driver="")).startswith("line 4: [fast] volume_driver: is required; installed are")
    assert refusal(one_backend().replace("volume_driver", "volume_drivr")).endswith("did you mean volume_driver?")


def test_backends_are_needed_unless_agents_can_bring_them(load, refusal):
    assert refusal("").startswith("[DEFAULT] enabled_backends: is required")
    assert load("[DEFAULT]\ntransport_url = fake:/").backends == {}


@pytest.mark.parametrize(
    ("default", "option", "name"),
    [
        ("host = h1", "", "fast"),
        ("host = h1", "backend_host = rbd:volumes", "rbd:volumes@fast"),
        ("host = h1\ntransport_url = fake:/", "", "h1@fast"),
        ("host = h1\ntransport_url = fake:/", "backend_host = ceph", "ceph@fast"),
    ],
)
def test_backend_is_named_after_its_host_only_where_it_has_one(load, default, option, name):
    backend = load(one_backend(option, default=default)).backends[name]
    assert (backend.name, backend.section, backend.host) == (name, "fast", name.rpartition("@")[0] or None)


def test_backend_may_have_an_options_name(load):
    config = load(backends(shard=ARRAY, host=ARRAY))
    assert (list(config.backends), config.conf.shard) == (["shard", "host"], None)
