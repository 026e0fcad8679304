"""On a small site."""

from contextlib import closing
from urllib.parse import quote

import pytest

from capacity import VolumeManager, config, errors
from capacity.api.server import running
from capacity.auth.tokens import Tokens
from tests.cli.shell import Shell, row
from tests.support.browser import ENTER, TAB
from tests.support.history import give_past
from tests.support.service import Client, Service
from tests.support.site import eventually, sql

pytestmark = [pytest.mark.servers, pytest.mark.xdist_group("chromium")]

THIN = {"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 2}
MARKUP = "\"'><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"
POOL = '<marquee>"&lt'
LISTS = ("", "/pools", "/volumes", "/tenants", "/agents", "/decisions", "/work")


def refused(work, *arguments, **keywords):
    with pytest.raises((errors.NoValidPool, errors.QuotaExceeded)):
        work(*arguments, **keywords)


def every_page(manager, volume):
    names = [f"/pool?name={quote(pool.name, safe='')}" for pool in manager.list_pools()]
    names += [f"/tenant?name={quote(volume.tenant, safe='')}", f"/search?q={quote(volume.name, safe='')}"]
    decisions = [f"/decisions/{each.id}" for each in manager.decisions.list(limit=2)]
    return [f"/ui{path}" for path in (*LISTS, *names, *decisions, f"/volumes/{volume.id}")]


def test_a_pools_page_has_its_chart_forecast_tenants_and_volumes(site, serve, browser):
    manager = site.start(thin=THIN)
    for name, tenant, size_gb, written_gb in (("big", "blue", 100, 10), ("busy", "red", 50, 50)):
        site.storage("thin").write(manager.create_volume(size_gb, name, tenant=tenant).backend_name, written_gb)
    manager.measure_volumes()
    give_past(manager, 30, allocated=lambda ago: 2 * ago)
    browser.open(serve(thin=THIN).admin, "/ui")
    assert "20 days until thin is full" in browser.text(".tiles")
    whole, *parts = browser.each("#pools .bar rect", "e.getBoundingClientRect().width")
    assert [round(100 * width / whole) for width in parts] == [75, 60]
    assert browser.each("#pools td.number") == ["60 GB", "150 GB", "200 GB", "50 GB", "20 days"]
    browser.follow("#pools th a")
    assert "Full in 20 days" in browser.text("#forecast") and "Growth 2 GB a day" in browser.text("#forecast")
    (line,) = browser.each("polyline.forecast", "[...e.points].map(p => [p.x, p.y])")
    used, ceiling = (
        browser.each(kind, "[...e.points].map(p => [p.x, p.y])")[1] for kind in (".area", "polyline.ceiling")
    )
    # It goes on as the samples went, for 20 days after their 30, and ends on the ceiling.
    assert (
        line[0] == used[-2]
        and line[1][1] == ceiling[-1][1]
        and line[1][0] / line[0][0] == pytest.approx(50 / 30, rel=0.01)
    )
    assert browser.text("#shares tbody") == "blue 100 GB 10 GB 1 red 50 GB 50 GB 1"
    assert browser.each("#volumes tbody th") == ["busy", "big"]
    assert browser.evaluate("performance.getEntriesByType('resource').length") == 0 and browser.console() == []


def test_the_starter_site_has_the_terminals_figures_in_fitting_units(site, browser, monkeypatch):
    monkeypatch.setenv("HOME", str(site.folder))
    shell = Shell(site)
    shell.text("init")
    path = site.folder / ".capacity" / "capacity.conf"
    (site.folder / "sparse").mkdir()
    for size in ("2", "3", "4M"):
        shell.text(f"volume create --size {size} --pool bulk")
    shell.text("volume create --size 1 --pool fast")
    sparse = f"[sparse]\nvolume_driver = file\npath = {site.folder}/sparse\n"
    sparse += "thin_provisioning = true\ntotal_capacity_gb = 1\n"
    path.write_text(path.read_text().replace("enabled_backends = ", "enabled_backends = sparse, ") + "\n" + sparse)
    with open(shell.json("volume create thin --size 1 --pool sparse")["location"], "r+b") as file:
        file.write(b"x" * 8192)
    assert row(shell.text("pool refresh"), "bulk")[-1] == "4.99"
    with running(config.load(path), port=0) as url, closing(Tokens(config.load(path))) as tokens:
        browser.open(admin := Client(url, tokens.create("ops", admin=True).token), "/ui")
        assert "4.99 GB is the largest volume that fits" in browser.text(".tiles") and "e-0" not in browser.text()
        browser.open(admin, "/ui/volumes")
        assert " KB sparse" in browser.text() and "4 MB" in browser.text()
    with VolumeManager.from_config(path) as manager:
        assert manager.create_volume(4.99).pool == "bulk"


def test_the_address_that_serve_prints_leads_to_the_dashboard(site, browser):
    with Service(site.write(a=1)) as service:
        assert f"{service.url}/ui" in service.log
        browser.open(admin := service.client(admin=True), "/")
        assert "1 of 1 pools up" in browser.text()
        java = {"Accept": "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2", "User-Agent": "Java/17"}
        assert [admin.get("/", headers=each).status for each in (None, java)] == [300, 300]
    browser.refresh()
    assert "these figures are old" in browser.text("#stale") and "1 of 1 pools up" in browser.text()


def test_a_volumes_page_says_where_it_is_and_why_and_outlives_it(api, browser):
    volume_id = api.alice.create(2, name="Payroll").json["volume"]["id"]
    api.manager.create_snapshot(volume_id, "friday")
    browser.open(api.admin, "/ui/search?q=roll")
    browser.follow("#volumes th a")
    assert "Pool bulk Why there best by the policy spread, ahead of fast" in browser.text("#volume")
    (alices,) = (each.id for each in api.tokens.list() if each.tenant == "alice")
    assert "friday" in browser.text("#snapshots") and f"UTC token {alices} Payroll 2 GB bulk" in browser.text(
        "#history"
    )
    browser.follow("#volume dd a")
    assert browser.text("#tenant tbody") == "alice \N{EN DASH} 4 none 1 none 1 none" and "Payroll" in browser.text(
        "#volumes"
    )
    api.manager.delete_volume(volume_id, cascade=True)
    browser.open(api.admin, "/ui/search?q=Pay")
    browser.follow("#gone th a")
    assert "Its end delete by" in browser.text("#volume") and len(browser.each("#history tbody tr")) == 4


def test_a_pool_that_is_down_says_since_when_and_how_old_its_figures_are(site, serve, browser):
    manager = site.start(a=10)
    manager.refresh()
    sql(manager, f"UPDATE backends SET began_us = began_us - {5 * 3600 * 10**6}")
    site.storage("a").fail("get_capacity_info", times=None)
    manager.refresh()
    sql(manager, f"UPDATE pools SET down_us = down_us - {3 * 3600 * 10**6}")
    admin = serve(a=10).admin
    for path in ("/ui", "/ui/pools", "/ui/pool?name=a"):
        browser.open(admin, path)
        assert "UTC (3 h ago). Its figures are from 5 h ago." in browser.text()


def test_each_refusal_is_named_for_what_it_is(serve, browser):
    api = serve(bulk=20, off=50, few={"size_gb": 10, "max_volumes": 1})
    manager = api.manager
    manager.disable_pool("off"), manager.set_quota("blue", gb=1)
    volume = manager.create_volume(1, pools=["few"])
    refused(manager.create_volume, 2, tenant="blue")
    refused(manager.extend_volume, volume, 11)
    browser.open(api.admin, "/ui")
    assert "It has no room: it holds 1, and max_volumes is 1." in browser.text("#pools")
    extend, quota, _ = (" ".join(each.split()) for each in browser.each("#decisions tbody tr"))
    assert extend.startswith("extend to 11 GB for default refused \N{EN DASH} few: needs 10 GB, has room for 9")
    assert quota.startswith("create 2 GB for blue over quota \N{EN DASH} tenant blue needs 2 more")
    browser.follow("#decisions tr:nth-child(2) th a")
    assert "Would have gone to bulk" in browser.text() and "Chosen" not in browser.text()
    assert browser.each("#verdicts .badge") == ["fits", "full", "disabled"]
    assert "holds 1 volumes, and may hold 1" in browser.text("#verdicts")
    browser.open(api.admin, f"/ui/decisions/{manager.decisions.list()[0].id}")
    assert browser.text("#verdicts tbody").startswith("few full") and "Problem" not in browser.text()


def test_errors_are_pages_that_say_what_to_do(api, browser):
    browser.open(api.alice, "/ui")
    assert "capacity token create --tenant ops --admin" in browser.text("#error")
    again = api.alice.get("/ui/sign-in")
    assert (again.status, again.headers["WWW-Authenticate"]) == (401, 'Basic realm="capacity"')
    assert api.admin.get("/ui/sign-in").headers["Location"] == "/ui"
    bad = [
        "/decisions/abc-1",
        "/volumes/x",
        "/pool?name=x",
        "/pool",
        "/tenant",
        "/nowhere",
        "/search?q=%00",
        "/volumes/%00",
    ]
    bad += ["/pools?page=0", "/pools?page=x", "/pools?order=x", "/decisions?marker=x", "/decisions?outcome=x"]
    for reply in (*(api.admin.get(f"/ui{path}") for path in bad), api.stranger.get("/ui"), api.admin.post("/ui", {})):
        assert 400 <= reply.status < 500 and 'id="error"' in reply.text, reply.text
        assert reply.headers["Content-Type"].startswith("text/html")


def test_the_search_and_the_focus_outlast_a_refresh_and_the_keyboard_reaches_everything(api, browser):
    browser.open(api.admin, "/ui")
    browser.press(TAB * 8 + "fa")
    api.manager.create_volume(3)
    browser.refresh()
    assert "3 GB claimed" in browser.text(".tiles") and browser.evaluate("document.activeElement.value") == "fa"
    browser.press("st" + ENTER)
    assert eventually(lambda: browser.each("#pools th a") == ["fast"])
    browser.press(TAB + ENTER + TAB)
    browser.refresh()
    assert browser.evaluate(
        "[document.activeElement.innerText, getComputedStyle(document.activeElement).outlineStyle]"
    ) == [
        "fast",
        "solid",
    ]
    browser.press(ENTER)
    assert eventually(lambda: browser.each("h1") == ["fast"]) and browser.console() == []


def test_every_page_is_readable_at_both_widths(site, serve, browser):
    backends = {"a-backend-with-a-rather-long-name": THIN, "broken": 10}
    manager = site.start(**backends)
    volume = manager.create_volume(
        150.5, "x" * 200, tenant="a-tenant-with-a-long-name-" + "y" * 40, description="words " * 50
    )
    site.storage(volume.pool).write(volume.backend_name, 90)
    manager.create_snapshot(manager.create_volume(0.1)), manager.claim(1), manager.set_default_quota(gb=100_000)
    give_past(manager, 10, allocated=lambda ago: ago)
    site.storage("broken").fail("get_capacity_info", times=None)
    refused(manager.create_volume, 500)
    admin = serve(**backends).admin
    for path in (*every_page(manager, volume), "/ui/nowhere"):
        browser.open(admin, path)
        for width in (1280, 1001, 390):
            browser.resize(width)
            assert browser.unreadable() == [], (path, width)


def test_names_with_markup_stay_text(serve, browser):
    api = serve(disks={"size_gb": 10, "pools": POOL, "backend_availability_zone": "<u>zone</u>"})
    manager = api.manager
    manager.create_type(MARKUP, {"note:x": MARKUP})
    with manager.acting_as(MARKUP):
        volume = manager.create_volume(1, MARKUP, tenant=MARKUP, volume_type=MARKUP, metadata={MARKUP: MARKUP})
        manager.attach_volume(volume, MARKUP), manager.create_snapshot(volume, MARKUP)
    manager.claim(1, tenant="..")
    refused(manager.create_volume, 11, tenant=MARKUP, volume_type=MARKUP)
    for path in (*every_page(manager, volume), f"/ui/pools?text={quote(MARKUP)}&backend={quote(MARKUP)}"):
        browser.open(api.admin, path)
        assert browser.each("img, main script, marquee, u") == [] and browser.console() == [], path
    browser.open(api.admin, f"/ui/search?q={quote(MARKUP)}")
    assert browser.each("input", "e.value") == browser.each("#tenants th a") == [MARKUP]
    browser.open(api.admin, "/ui/tenants")
    browser.follow("#tenants tr:last-child th a")
    assert browser.each("h1") == [".."]
    assert api.admin.get("/ui").headers["Content-Security-Policy"].startswith("default-src 'none'; style-src 'sha256-")


def test_a_trace_that_cannot_be_read_does_not_hide_the_pools(site, serve):
    (site.folder / "a-file").touch()
    page = serve(None, "[trace]\npath = a-file").admin.get("/ui").text
    assert page.count("<svg") == 2 and "the trace can&#39;t be read" in page
