from shutil import which
from urllib.parse import quote

import pytest

from capacity.api import dashboard
from tests.api.browser import chromium
from tests.support.site import eventually

pytestmark = [pytest.mark.servers, pytest.mark.xdist_group("chromium")]

MARKUP = "\"'><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"
POOL = '<marquee>"&lt'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (which("chromium") and which("chromedriver")):
        pytest.skip("chromium and chromedriver are not installed")
    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started


def test_bars_are_to_scale_and_the_page_loads_nothing(site, serve, browser):
    api = serve(thin={"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 2})
    site.storage("thin").write(api.manager.create_volume(150).backend_name, 20)
    api.manager.refresh()
    api.manager.claim(5)
    browser.open(api.admin, "/ui")
    limit, *others = browser.each(".bar rect", "e.getBoundingClientRect().width")
    assert [round(200 * width / limit) for width in others] == [150, 20]
    assert len(set(browser.each(".bar rect", "getComputedStyle(e).fill"))) == 3
    assert browser.each("#pools td.number")[:4] == ["20 GB", "150 GB", "200 GB", "45 GB"]
    assert browser.each("#work td")[:4] == ["held", "thin", "default", "5 GB"]
    assert browser.evaluate("performance.getEntriesByType('resource').length") == 0
    assert browser.console() == []
    assert api.admin.get("/ui").headers["Content-Security-Policy"].startswith("default-src 'none'; style-src 'sha256-")


def test_names_with_markup_stay_text(serve, browser):
    api = serve(disks={"size_gb": 10, "pools": POOL, "backend_availability_zone": "<u>zone</u>"})
    api.manager.create_type(MARKUP, {"note:x": MARKUP})
    api.manager.claim(1, tenant=MARKUP, volume_type=MARKUP)
    api.manager.set_quota(MARKUP, gb=1)
    client = type(api.admin)(api.url, api.tokens.create(MARKUP).token)
    assert [client.create(size, volume_type=MARKUP).status for size in (1, 11)] == [413, 413]

    def is_harmless():
        return browser.each("img, script, marquee, u") == [] and browser.console() == []

    browser.open(api.admin, f"/ui?pool={quote(MARKUP)}")
    assert browser.each("input", "e.value") == [MARKUP] and is_harmless()
    browser.open(api.admin, "/ui")
    assert browser.each("#pools .name b") == [f"disks#{POOL}"] and MARKUP in browser.each("#work td")
    refused, quota, _ = browser.each("#decisions td.text")
    assert f"disks#{POOL} needs 11 GB, has room for 9" in refused and f"tenant {MARKUP} needs 1 more" in quota
    assert is_harmless()

    browser.click("#decisions a")
    assert eventually(lambda: browser.each("#verdicts td"))[:2] == [f"disks#{POOL}", "full"]
    assert f"note:x = {MARKUP}" in browser.each("dd") and is_harmless()


def test_pages_are_bounded_with_thousands_of_pools_and_put_trouble_first(site, serve):
    site.storage("broken").fail("get_capacity_info", times=None)
    api = serve(many={"size_gb": 10, "pool_count": 2000}, broken=1)
    api.alice.create(9)
    api.alice.create(11)
    page = api.admin.get("/ui").text
    assert page.count("<svg") == dashboard.MAX_POOLS and "50 of 2001 pools" in page and len(page) < 100_000
    fullest = api.admin.get("/v3/volumes/detail?all_tenants=1").json["volumes"][0]["os-vol-host-attr:host"]
    assert [row.partition("<")[0] for row in page.split('"name"><b>')[1:3]] == ["broken", fullest]
    assert api.admin.get("/ui?pool=P1999").text.count("<svg") == 1
    refusal = api.admin.get("/v3/scheduler-actions").json["scheduler_actions"][0]
    assert api.admin.get(f"/ui/decisions/{refusal['id']}").text.count("<tr>") == 1 + dashboard.MAX_VERDICTS


def test_trace_that_cannot_be_read_does_not_hide_the_pools(site, serve):
    (site.folder / "a-file").touch()
    page = serve(None, "[trace]\npath = a-file").admin.get("/ui").text
    assert page.count("<svg") == 2 and "the trace can&#39;t be read" in page
