import pickle
from datetime import UTC, datetime

import mock
import pytest

from capacity import errors
from capacity.accounting import room
from capacity.hooks import Point
from capacity.ledger import view
from capacity.ledger.changes import Cursor
from capacity.trace.replay import replay
from tests.support.databases import on_server
from tests.support.faults import at
from tests.support.site import at_once, claimed, eventually, in_mid_call, let_leases_run_out, sql


@pytest.mark.parametrize("managers", [1, 5])
def test_of_five_simultaneous_threes_on_ten_three_fit(any_site, managers):
    any_site.write(a=10)
    made = [any_site.manager() for _ in range(managers)]
    results = at_once(*(lambda n=n: made[n % managers].create_volume(3) for n in range(5)))
    assert sum(isinstance(result, errors.NoValidPool) for result in results) == 2
    assert claimed(made[0]) == {"a": 9}


def test_three_managers_agree_on_the_one_request_that_fitted(any_site):
    any_site.write(a=1000)
    managers = [any_site.manager() for _ in range(3)]
    at_once(*(lambda m=m: m.create_volume(600) for m in managers[:2]))
    assert [claimed(manager) for manager in managers] == [{"a": 600}] * 3


def test_the_loser_of_a_race_goes_elsewhere_without_using_an_attempt(any_site):
    manager, rival = any_site.start({"scheduler_max_attempts": 1}, a=100, b=90), any_site.manager()
    with at(Point.DECIDED, lambda: rival.claim(60)):
        assert manager.create_volume(60).pool == "b"
    assert (claimed(manager), manager.audit()) == ({"a": 60, "b": 60}, [])


def test_a_pool_that_was_disabled_after_the_decision_is_not_used(any_site):
    manager, rival = any_site.start(a=100, b=90), any_site.manager()
    with at(Point.DECIDED, lambda: rival.disable_pool("a")):
        assert manager.create_volume(1).pool == "b"


def test_a_claim_worked_out_under_an_old_ratio_loses(any_site):
    thin = {"size_gb": 100, "thin_provisioning": True}
    manager = any_site.start(a=thin | {"max_over_subscription_ratio": 2})
    with at(Point.DECIDED, lambda: any_site.start(a=thin).refresh()):
        with pytest.raises(errors.NoValidPool):
            manager.create_volume(150)


@pytest.mark.parametrize(
    "any_site", [on_server(name, pytest.mark.slow) for name in ("postgresql", "mariadb")], indirect=True
)
def test_a_change_that_the_cursor_missed_causes_no_refusal(any_site):
    # Only a server has changes that commit out of order.
    manager, rival = any_site.start(a=100), any_site.manager()
    (held,) = manager.claim(100)
    manager.list_pools()
    rival.release(held)
    with mock.patch.object(Cursor, "advance", lambda cursor, _: (cursor, {})):
        assert manager.claim(100)


def test_a_sqlite_ledger_that_was_changed_by_hand_is_soon_read_whole(site):
    with mock.patch.object(view, "_TRUSTED_S", 0):
        manager = site.start(a=100)
        manager.disable_pool("a")
        sql(manager, "UPDATE pools SET disabled = 0")
        assert manager.claim(100)


ONE_STORE = {"size_gb": 100, "pool_count": 50, "store": "disk"}


def test_each_pool_of_a_store_shows_what_this_manager_and_a_rival_have_claimed_on_the_others(any_site):
    manager, rival = any_site.start(a=ONE_STORE), any_site.manager()
    manager.claim(10, count=3)
    (held,) = rival.claim(20)
    assert manager.claim(30)
    with pytest.raises(errors.NoValidPool, match="needs 21 GB, has room for 20 "):
        manager.claim(21)
    rival.release(held)
    assert {pool.room_gb for pool in manager.list_pools()} == {40}
    with pytest.raises(errors.NoValidPool, match="once 4 of the 5 claims are placed"):
        manager.claim(10, count=5)
    assert manager.claim(40)
    replayed = replay([any_site.folder / "state" / "trace"])
    assert replayed.same == replayed.decisions > 10


def test_a_batch_on_a_shared_store_works_out_no_room_for_the_pools_that_it_leaves_alone(site):
    manager = site.start(a=ONE_STORE)
    manager.claim(1, count=2)
    with mock.patch.object(room, "growth_bounds", wraps=room.growth_bounds) as worked_out:
        manager.claim(1, count=5)
    assert 0 < worked_out.call_count < ONE_STORE["pool_count"]


def test_a_refusals_verdicts_are_of_that_moment_whenever_they_are_read_and_can_be_pickled(site):
    manager = site.start(a=ONE_STORE)
    manager.claim(10)
    with pytest.raises(errors.NoValidPool) as refusal:
        manager.claim(95)
    manager.claim(50)
    for error in (pickle.loads(pickle.dumps(refusal.value)), refusal.value):
        assert [each.room_gb for each in error.verdicts] == [90] * 50


def test_a_batch_is_refused_whole(any_site):
    manager = any_site.start(a=100)
    with pytest.raises(errors.NoValidPool, match="once 1 of the 2 claims are placed: a: needs 60 GB, has room for 40"):
        manager.claim(60, count=2)
    assert claimed(manager) == {"a": 0}


def test_a_batch_that_fits_only_one_way_is_found(any_site):
    manager = any_site.start(a=60, b=50)
    assert [claim.pool for claim in manager.claim([30, 50, 30])] == ["a", "b", "a"]


def test_unlike_requests_carry_their_own_keywords(site):
    held = site.start(a=100, b=50).claim([{"size_gb": 5, "pools": ["b"], "tenant": "blue"}, 10], tenant="red")
    assert [(c.size_gb, c.pool, c.tenant) for c in held] == [(5, "b", "blue"), (10, "a", "red")]


def test_a_claim_is_used_once_and_charged_once(any_site):
    manager = any_site.start(a=20)
    first, second = manager.claim(10, count=2, tenant="blue")
    assert first.expires_at > datetime.now(UTC)
    with pytest.raises(errors.InvalidRequest, match="is for 10 GB"):
        manager.create_volume(11, claim=first)
    with pytest.raises(errors.InvalidRequest, match="not taken with this host"):
        manager.create_volume(10, claim=first, host="elsewhere")
    volume = manager.create_volume(10, claim=first)
    with pytest.raises(errors.NotFound):
        manager.create_volume(10, claim=first)
    assert manager.renew(second).expires_at > second.expires_at
    for held in (second, second, first):
        manager.release(held)
    assert (volume.tenant, claimed(manager), manager.audit()) == ("blue", {"a": 10}, [])


def test_a_create_from_a_claim_is_rescheduled_within_its_request(site):
    manager = site.start(a=300, b=200, c=100)
    (held,) = manager.claim(10, pools=["a", "c"])
    site.storage("a").fail("create_volume")
    assert manager.create_volume(10, claim=held).pool == "c"


def test_an_expired_claim_gives_way_to_a_new_request(any_site):
    manager = any_site.start(a=10)
    (held,) = manager.claim(10)
    let_leases_run_out(manager)
    for use in (manager.renew, lambda claim: manager.create_volume(10, claim=claim)):
        with pytest.raises(errors.NotFound, match="expired"):
            use(held)
    assert manager.create_volume(10).status == "available"


def test_a_dry_run_does_not_count_expired_claims_and_claims_nothing(site):
    manager = site.start(a=10)
    manager.claim(10)
    assert manager.explain(10).pool is None
    let_leases_run_out(manager)
    assert (manager.explain(10).pool, claimed(manager)) == ("a", {"a": 0})


def test_a_live_operation_renews_its_lease(any_site):
    manager = any_site.start({"claim_lease": 0.3}, a=10)

    def lease():
        return sql(manager, "SELECT lease_until_us FROM claims")[0][0]

    with in_mid_call(any_site.storage("a"), "create_volume", "before", lambda: manager.create_volume(1)):
        first = lease()
        eventually(lambda: lease() > first + 300_000)


def test_quotas_hold_across_managers_and_pools(any_site):
    any_site.start(a=100, b=100).set_quota("blue", gb=25)
    managers = [any_site.manager() for _ in range(5)]
    results = at_once(*(lambda m=m: m.create_volume(10, tenant="blue") for m in managers))
    refusals = [str(result) for result in results if isinstance(result, errors.QuotaExceeded)]
    assert refusals == ["tenant blue needs 10 more, and has used 20 of its 25 GB"] * 3
    manager = managers[0]
    assert (manager.explain(10, tenant="blue").pool, manager.explain(10, tenant="red").quota) == (None, None)
    smaller, more = "ask for 5 GB, the most that fits now", "raise the quota of blue to {} GB".format
    assert manager.explain(10, tenant="blue").suggestions == (smaller, more(30))
    assert manager.explain(500, tenant="blue").suggestions[0] == smaller
    assert manager.explain(1, tenant="blue").largest_gb == 5
    with pytest.raises(errors.QuotaExceeded):
        manager.extend_volume(manager.list_volumes()[0], 16)
    assert sum(claimed(manager).values()) == 20


def test_a_quota_set_later_counts_what_the_tenant_has(site):
    manager = site.start(a=100)
    volume = manager.create_volume(10, tenant="blue")
    assert manager.set_quota("blue", volumes=1).claimed_volumes == 1
    with pytest.raises(errors.QuotaExceeded, match="1 of its 1 volumes"):
        manager.claim(1, tenant="blue")
    manager.extend_volume(volume, 20)
    manager.set_quota("blue", volumes=-1)
    assert manager.claim(1, tenant="blue")


def test_iops_throughput_and_count_are_budgets_like_space(any_site):
    manager = any_site.start(a={"size_gb": 100, "total_iops": 1000, "total_throughput_mbps": 100, "max_volumes": 3})
    manager.create_type("db", {"resources:iops_per_gb": "30", "resources:throughput_mbps": "50"})
    volume = manager.extend_volume(manager.create_volume(10, volume_type="db"), 20)
    with pytest.raises(errors.NoValidPool, match="needs 600 IOPS, has 400 left"):
        manager.create_volume(20, volume_type="db")
    manager.create_volume(1, volume_type="db")
    with pytest.raises(errors.NoValidPool, match="needs 50 MB/s, has 0 left"):
        manager.create_volume(1, volume_type="db")
    manager.create_volume(1)
    with pytest.raises(errors.NoValidPool, match="holds 3 volumes"):
        manager.create_volume(1)
    manager.delete_volume(volume)
    assert manager.get_pool("a").resources["iops"] == {"limit": 1000, "claimed": 30}


def test_affinity_binds_the_other_volumes_reschedule_too(any_site):
    manager, a = any_site.start(a=300, b=200, c=100), any_site.storage("a")
    a.fail("create_volume")
    with in_mid_call(a, "create_volume", "before", lambda: manager.create_volume(1, name="first")) as first:
        assert manager.create_volume(1, different_pool_from="first").pool == "b"
    assert first.result().pool == "c"


def test_affinity_holds_when_the_other_volume_moves_after_the_decision(any_site):
    manager, rival = any_site.start(a=100, b=200), any_site.manager()
    anchor = manager.create_volume(1, pools=["a"])
    with at(Point.DECIDED, lambda: rival.move_volume(anchor, "b")):
        apart = manager.create_volume(1, different_pool_from=[anchor])
    assert apart.pool == "a"
    manager.delete_volume(apart)
    with at(Point.DECIDED, lambda: rival.move_volume(anchor, "a")):
        assert manager.create_volume(1, same_pool_as=[anchor.id]).pool == "a"


def test_a_claims_affinity_passes_to_its_volume(site):
    manager = site.start(a=100, b=100)
    anchor = manager.create_volume(1, pools=["a"])
    volume = manager.create_volume(1, claim=manager.claim(1, different_pool_from=anchor)[0])
    with pytest.raises(errors.NoValidPool):
        manager.move_volume(anchor, volume.pool)


def test_a_shard_is_filled_before_any_other_pool_is_used(site):
    site.write({"shard": "1/2"}, a={"size_gb": 10, "pool_count": 8})
    other = site.manager(site.write({"shard": "2/2"}, file="other.conf", a={"size_gb": 10, "pool_count": 8}))
    theirs = {verdict.pool for verdict in other.explain(10).verdicts if verdict.kind == "fits"}
    manager = site.manager()
    order = [manager.claim(10)[0].pool for _ in range(8)]
    assert 0 < len(theirs) < 8
    assert set(order[-len(theirs) :]) == theirs


def test_host_means_its_own_pools_and_the_shared_ones(site):
    manager = site.start(a={"size_gb": 10, "backend_host": "h1"}, b={"size_gb": 99, "backend_host": "h2"}, c=5)
    assert [manager.create_volume(size, host="h1").pool for size in (10, 5)] == ["h1@a", "c"]
    with pytest.raises(errors.NoValidPool):
        manager.create_volume(1, host="h1")


def test_a_tenants_policy_steers_its_volumes(site):
    manager = site.start(extra="[policy:tight]\nbase = pack\npools = s*\ntenants = blue", big=900, s1=100, s2=50)
    assert [manager.create_volume(10, tenant=tenant).pool for tenant in ("blue", "red")] == ["s2", "big"]
