import pytest

from capacity import errors
from tests.support.site import at_once


def test_the_default_quota_is_each_limit_that_a_tenant_was_not_given(any_site):
    manager = any_site.start(a=100)
    manager.create_volume(4, tenant="old")
    manager.set_quota("own", gb=20), manager.set_quota("free", gb=-1)
    assert any_site.manager().set_default_quota(gb=5, volumes=2) == manager.get_default_quota()
    assert "used 0 of its 5 GB" in manager.explain(6, tenant="new").quota
    for tenant, size_gb in (("old", 2), ("new", 6), ("own", 21)):
        with pytest.raises(errors.QuotaExceeded):
            manager.create_volume(size_gb, tenant=tenant)
    manager.create_volume(20, tenant="own"), manager.create_volume(30, tenant="free")
    manager.set_default_quota(gb=7)
    assert {q.tenant: (q.limit_gb, q.limit_volumes, q.defaults) for q in manager.list_quotas()} == {
        **dict.fromkeys(("old", "new"), (7, 2, ("gb", "volumes"))),
        "own": (20, 2, ("volumes",)),
        "free": (None, 2, ("volumes",)),
    }
    assert manager.reset_quota("free").limit_gb == manager.get_quota("unseen").limit_gb == 7
    manager.set_default_quota(gb=-1)
    assert manager.create_volume(9, tenant="free") and manager.get_quota("own").limit_gb == 20


def test_a_tenant_that_comes_while_the_default_changes_gets_the_new_one(any_site):
    one, other = any_site.start(a=100), any_site.manager()
    for n in range(1, 16):
        at_once(lambda n=n: one.claim(1, tenant=f"t{n}"), lambda n=n: other.set_default_quota(gb=n + 1))
        assert one.get_quota(f"t{n}").limit_gb == n + 1


@pytest.mark.parametrize(
    ("specs", "why"),
    [
        ({"teir": "gold"}, "a has no teir"),
        ({"tier": "silver"}, "a has tier = 'gold'"),
        ({"provisioning:type": "thin"}, "a is thick"),
        ({"RESKEY:availability_zones": "mars"}, "a is in no zone"),
        ({"resources:iops": "101"}, "a has 100 IOPS in all"),
    ],
)
def test_a_type_that_no_pool_matches_is_named_when_it_is_saved_and_when_it_is_used(site, caplog, specs, why):
    manager = site.start(a={"size_gb": 10, "extra_capabilities": '{"tier": "gold"}', "total_iops": 100})
    manager.create_type("odd", specs)
    assert "no pool matches the volume type odd" in caplog.text and why in caplog.text
    assert why in manager.check_type("odd")
    with pytest.raises(errors.NoValidPool, match="no pool matches the volume type odd") as refused:
        manager.create_volume(1, volume_type="odd")
    assert refused.value.public.startswith("No storage matches the volume type odd") and why not in refused.value.public


def test_a_type_whose_pool_is_full_disabled_or_yet_to_report_is_not_blamed(site, caplog):
    gold = {"size_gb": 10, "extra_capabilities": '{"tier": "gold"}'}
    manager = site.start(a=gold, b=10)
    manager.create_type("gold", {"tier": "gold", "free_capacity_gb": ">= 5"})
    manager.create_volume(8, volume_type="gold")
    manager.disable_pool("a")
    with pytest.raises(errors.NoValidPool) as refused:
        manager.create_volume(1, volume_type="gold")
    assert manager.check_type("gold") is None and "matches" not in refused.value.public
    site.storage("new").fail("get_capacity_info", times=None)
    site.start(a=gold, new=10).update_type("gold", {"tier": "silver"})
    assert "no pool matches" not in caplog.text


def test_a_new_or_lower_quota_purges_nothing_that_was_deleted_before(site):
    manager = site.start({"delete_retention": 3600}, a=1000)

    def delete(name, size_gb):
        manager.delete_volume(manager.create_volume(size_gb, name))
        return [each.name for each in manager.list_volumes(status="trashed")]

    manager.set_default_quota(gb=20)
    delete("raised since", 5)
    manager.set_default_quota(gb=-1)
    delete("unlimited", 50)
    manager.set_default_quota(gb=100)
    delete("under 100", 30)
    manager.set_default_quota(gb=20)
    assert delete("first", 1) == ["raised since", "unlimited", "under 100", "first"]
    assert delete("second", 1) == ["raised since", "unlimited", "under 100", "first", "second"]
    assert delete("third", 19) == ["raised since", "unlimited", "under 100", "second", "third"]
    assert manager.volume_history("first")[-1].actor.startswith("the trash's cap, after a delete by ")
