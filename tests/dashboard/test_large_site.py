import mock
import pytest

from capacity.api.dashboard import BRIEF, PER_PAGE
from capacity.ledger import listings
from tests.api.conftest import served
from tests.support.site import Site

pytestmark = [pytest.mark.servers, pytest.mark.xdist_group("chromium")]

BACKENDS = {
    "a": {"size_gb": 10, "pool_count": 59},
    "b": {"size_gb": 10, "pool_count": 60},
    "thin": {"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 10},
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """120 pools: 59 are down, one is disabled, one is full, and one is nearly all written."""
    site = Site(tmp_path_factory.mktemp("large"))
    manager = site.start(**BACKENDS)
    site.storage("thin").write(manager.create_volume(150, "oldest", tenant="first-tenant").backend_name, 99)
    manager.create_volume(10, pools=["b#p59"])
    manager.create_volumes([{"size_gb": 4, "name": f"Disk-{n}", "tenant": f"t{n}", "pools": ["b"]} for n in range(110)])
    manager.disable_pool("b#p7")
    site.storage("a").fail("get_capacity_info", times=None)
    manager.refresh()
    with served(site, **BACKENDS) as api:
        yield api
    site.close()


def through_pages(browser, selector, expression="e.innerText"):
    found = browser.each(selector, expression)
    while browser.each("[rel=next]"):
        assert len(found) < 1000 and len(browser.each(selector)) == PER_PAGE
        browser.follow("[rel=next]")
        found += browser.each(selector, expression)
    return found


def test_trouble_is_counted_and_findable_and_the_full_pools_stay_in_view(large, browser):
    browser.open(large.admin, "/ui")
    assert "60 of 120 pools up, 59 down, 1 disabled, 2 with a warning" in browser.text(".tiles")
    names = browser.each("#pools th a")
    assert names[:2] == ["thin", "b#p59"] and len(names) == BRIEF
    assert "up warning 99%" in browser.text("#pools tbody:first-of-type") and "writes fail" in browser.text(
        "#pools .note"
    )
    assert browser.each("#pools .use", "e.className")[0] == "use full"
    assert browser.each("#troubles th a") == ["59 pools of a", "b#p7"]
    browser.follow(".tiles a[href$=disabled]")
    assert browser.each("#pools th a") == ["b#p7"]
    browser.open(large.admin, "/ui")
    browser.follow("#troubles th a")
    assert sorted(through_pages(browser, "#pools th a")) == sorted(f"a#p{n}" for n in range(59))


@pytest.mark.parametrize(("page", "rows"), [("pools", 120), ("volumes", 112), ("tenants", 112), ("decisions", 112)])
def test_paging_reaches_every_row_once(large, browser, page, rows):
    browser.open(large.admin, f"/ui/{page}")
    browser.resize(390)
    assert browser.unreadable() == []
    found = through_pages(browser, f"#{page} tbody th a", "e.href")
    assert len(found) == len(set(found)) == rows


def test_a_decision_has_every_pools_verdict(large, browser):
    newest = large.manager.decisions.list()[0].id
    browser.open(large.admin, f"/ui/decisions/{newest}")
    assert "Ruled out: 60 not asked for" in browser.text("#verdicts") and "Problem" not in browser.text()
    in_order = [each.pool for each in large.manager.decisions.show(newest).verdicts]
    assert through_pages(browser, "#verdicts tbody th") == in_order and len(set(in_order)) == 120


def test_one_search_finds_everything(large, browser):
    def found(text):
        browser.open(large.admin, f"/ui/search?q={text}")
        return browser.each("tbody th a")

    volume, decision = large.manager.get_volume("oldest"), large.manager.decisions.list()[0]
    assert (found("B%23P17"), found("isk-77"), found("t109")) == (["b#p17"], ["Disk-77"], ["t109"])
    assert found(volume.id[:13]) == found(f"+{volume.id.upper()}") == ["oldest"] and len(found(decision.id)) == 1
    assert large.admin.get("/ui/volumes/oldest").headers["Location"] == f"/ui/volumes/{volume.id}"
    assert found("%25") == found("_") == [] and "Nothing has that" in browser.text()
    assert len(found("disk")) == PER_PAGE and "type more" in browser.text()
    with mock.patch.object(listings, "SEARCHED_WITHIN", 5):
        assert (found("old"), found("ldest"), found("t99")) == (["oldest"], [], ["t99"])
