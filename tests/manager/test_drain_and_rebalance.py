import pytest

from capacity import errors
from tests.support import drivers
from tests.support.site import claimed


def test_drain_closes_the_pool_and_says_why_the_rest_stays(any_site):
    manager = any_site.start(a=100, b=30, c=drivers.section(drivers.Minimal, total_capacity_gb=500))
    made = {size: manager.create_volume(size, pools=["a"]) for size in (50, 20, 10, 5)}
    manager.attach_volume(made[5], "vm-7")
    results = {result.size_gb: result for result in manager.drain_pool("a")}
    assert {size: (r.outcome, r.target) for size, r in results.items()} == {
        50: ("skipped", None), 20: ("moved", "b"), 10: ("moved", "b"), 5: ("skipped", None),
    }  # fmt: skip
    assert "b: needs 50 GB, has room for 30" in results[50].reason
    assert "vm-7" in results[5].reason
    assert manager.get_pool("a").state == "disabled"
    with pytest.raises(errors.InvalidRequest, match="no open_volume"):
        manager.move_volume(made[50], "c")


def test_nothing_moves_until_a_plan_is_applied_and_it_can_be_rerun(any_site):
    manager = any_site.start(a=100, b=100)
    for _ in range(8):
        manager.create_volume(10, pools=["a"])
    plan = manager.plan_rebalance()
    assert (len(plan.moves), claimed(manager)) == (3, {"a": 80, "b": 0})

    def interrupt(volume_id, *_):
        if volume_id == plan.moves[1].volume_id:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        manager.apply_plan(plan, progress=interrupt)
    assert [result.outcome for result in manager.apply_plan(plan)] == ["skipped", "moved", "moved"]
    assert (claimed(manager), manager.plan_rebalance().moves, manager.audit()) == ({"a": 50, "b": 30}, (), [])


def test_a_move_that_would_raise_the_deviation_is_not_planned(site):
    manager = site.start(a=100, b=100)
    manager.create_volume(35, pools=["a"])
    for pool, size in (("a", 55), ("b", 60)):
        manager.attach_volume(manager.create_volume(size, pools=[pool]), "vm")
    assert manager.plan_rebalance().moves == ()


def test_a_volume_that_a_rule_pins_stays_on_the_fullest_pool(site):
    manager = site.start(a=100, b=100)
    manager.create_type("on-a", {"volume_backend_name": "a"})
    pinned = [manager.create_volume(30, volume_type="on-a")]
    pinned.append(manager.create_volume(10, same_pool_as=manager.create_volume(10, name="anchor", pools=["a"])))
    free = manager.create_volume(30, pools=["a"])
    plan = manager.plan_rebalance()
    assert [move.volume_id for move in plan.moves] == [free.id]
    manager.apply_plan(plan)
    assert manager.plan_rebalance().moves == ()
    for volume in (*pinned, "anchor"):
        with pytest.raises(errors.NoValidPool):
            manager.move_volume(volume, "b")


def test_each_move_is_checked_against_the_present(site):
    manager = site.start(a=100, b=100)
    for _ in range(10):
        manager.create_volume(10, pools=["a"])
    plan = manager.plan_rebalance()
    deleted, attached, *_ = (move.volume_id for move in plan.moves)
    manager.delete_volume(deleted)
    manager.attach_volume(attached, "vm")
    manager.create_volume(70, pools=["b"])
    results = manager.apply_plan(plan)
    assert [result.outcome for result in results] == ["skipped", "skipped", "moved", "skipped"]
    assert "no longer even" in results[3].reason


def test_the_allocated_metric_moves_what_is_written(site):
    thin = {"size_gb": 100, "thin_provisioning": True}
    manager = site.start(extra="[rebalance]\nmetrics = allocated", a=thin, b=thin)
    volumes = [manager.create_volume(30, pools=["a"]) for _ in range(3)]
    for volume in volumes[1:]:
        site.storage("a").write(volume.backend_name, 30)
    manager.refresh()
    (move,) = manager.plan_rebalance().moves
    assert move.volume_id != volumes[0].id
