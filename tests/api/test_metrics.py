import re
import subprocess
from pathlib import Path
from shutil import which

import pytest
from prometheus_client.parser import text_string_to_metric_families

from capacity.units import GIB
from tests.api.conftest import made
from tests.support.history import give_past
from tests.support.site import eventually

ROOT = Path(__file__).parents[2]
ALERTS, ALERT_TESTS = ROOT / "etc/alerts.yml", Path(__file__).with_name("alerts_test.yml")

needs_promtool = pytest.mark.skipif(not which("promtool"), reason="promtool is not installed")


def scrape(api):
    """By the name without `capacity_`, and then the labels' values in the order of their names."""
    return {
        (sample.name.removeprefix("capacity_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(api.admin.get("/metrics").text)
        for sample in family.samples
    }


def promtool(*words, text=None):
    done = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.servers
def test_metrics_show_pools_decisions_and_a_stuck_cleanup(site, serve):
    api = serve(fast={"size_gb": 10, "max_volumes": 7}, bulk=20, off=1)
    api.manager.disable_pool("off")
    site.storage("bulk").fail("create_volume", when="after")
    site.storage("bulk").fail("delete_volume", times=None)
    made(api.alice.create(4))
    assert api.alice.create(30).status == 413
    found = scrape(api)
    expected = {
        ("pool_size_bytes", "fast"): 10 * GIB,
        ("pool_claimed_bytes", "fast"): 4 * GIB,
        ("pool_room_bytes", "fast"): 6 * GIB,
        ("pool_resource_limit", "fast", "count"): 7,
        ("pool_state", "fast", "up"): 1,
        ("pool_state", "off", "up"): 0,
        ("pool_state", "off", "disabled"): 1,
        ("decisions_total", "placed"): 2,
        ("decisions_total", "refused"): 1,
        ("refusals_total", "no_valid_pool"): 1,
        ("refusals_total", "quota_exceeded"): 0,
        ("reschedules_total",): 1,
        ("work_overdue", "cleanup"): 1,
        ("stuck_cleanups",): 1,
        ("stuck_cleanup_bytes",): 4 * GIB,
        ("http_requests_total", "413", "POST", "/v3/volumes"): 1,
        ("http_request_duration_seconds_count", "POST", "/v3/volumes"): 2,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert 0 <= found["pool_report_age_seconds", "fast"] < 600


@pytest.mark.servers
def test_callers_cannot_add_series(api):
    def series_after(word, method):
        for client in (api.alice, api.stranger):
            client.get(f"/v3/{word}/volumes/{word}")
            client.request(method, f"/{word}")
        scrape(api)
        return set(scrape(api))

    assert series_after("one", "PATCH") == series_after("two", "TRACE")


@pytest.mark.servers
def test_metrics_have_the_forecast_and_only_the_largest_tenants(site, serve):
    manager = site.start(a=2000, idle=1)
    manager.create_volumes([{"size_gb": n, "tenant": f"t{n}", "pools": ["a"]} for n in range(1, 53)])
    manager.set_quota("t52", gb=60)
    give_past(manager, 10, lambda ago: 2 * ago, pools=["a"])
    api = serve(a=2000, idle=1)
    found = eventually(lambda: ("pool_until_full_seconds", "likely", "a") in (each := scrape(api)) and each)
    assert found["pool_until_full_seconds", "likely", "a"] == pytest.approx(311 * 86400, rel=0.001)
    assert found["pool_growth_bytes_per_second", "provisioned", "a"] == pytest.approx(2 * GIB / 86400)
    assert ("pool_until_full_seconds", "likely", "idle") not in found
    assert {key[1] for key in found if key[0] == "tenant_claimed_bytes"} == {f"t{n}" for n in range(3, 53)}
    assert [found[key] for key in (("tenant_limit_bytes", "t52"), ("tenants",), ("tenants_claimed_bytes",))] == [
        60 * GIB,
        52,
        1378 * GIB,
    ]


@needs_promtool
@pytest.mark.servers
def test_metrics_are_well_formed_and_have_all_that_the_alerts_and_the_manual_name(serve):
    api = serve({"transport_url": "fake:/"}, a=10)
    made(api.alice.create(1))
    text = api.admin.get("/metrics").text
    promtool("check", "metrics", text=text)
    served = set(re.findall(r"# TYPE (capacity_\w+)", text))
    assert set(re.findall(r"\bcapacity_\w+", ALERTS.read_text())) <= served
    manual = (ROOT / "docs/api.md").read_text()
    assert [name for name in served if not name.endswith("_created") and f"`{name[9:]}`" not in manual] == []


@needs_promtool
def test_each_alert_fires_when_it_should():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", ALERT_TESTS)
    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == set(
        re.findall(r'alertname="(\w+)"', ALERT_TESTS.read_text())
    )
