"""Volumes that must share a pool move together, and a volume that was moved to another host stays there."""

import pytest

from capacity import errors
from capacity.hooks import Point
from capacity.model import Affinities
from capacity.units import MIB
from tests.cli.shell import Shell
from tests.live.conftest import THIN, Scene
from tests.support.faults import at, interrupt
from tests.support.site import claimed


def chain(manager, *sizes_gb):
    """Each is tied to the one before it, on the pool a."""
    made = []
    for number, size_gb in enumerate(sizes_gb):
        made.append(manager.create_volume(size_gb, f"v{number}", pools="a", same_pool_as=made[-1:]))
    return made


def where(manager):
    return [each.pool for each in manager.list_volumes()]


def test_a_drain_claims_a_group_together_on_the_best_pool_that_takes_all_of_it(any_site):
    manager = any_site.start(a=100, b={"size_gb": 90, "max_volumes": 2}, c=60, d=59)
    chain(manager, 10, 20, 30)
    seen = []
    with at(Point.DRIVER_CALLED, lambda: seen.append(claimed(manager)), "create_volume"):
        results = manager.drain_pool("a")
    assert seen == [{"a": 60, "b": 0, "c": 60, "d": 0}]
    assert ([each.outcome for each in results], where(manager), manager.audit()) == (["moved"] * 3, ["c"] * 3, [])
    assert manager.get_affinity("v1").same_pool_as == tuple(sorted(manager.get_volume(v).id for v in ("v0", "v2")))


def test_a_group_that_fits_nowhere_whole_stays_and_says_why(site):
    manager = site.start(a=100, b=25, c=25)
    chain(manager, 10, 20)
    results = manager.drain_pool("a")
    assert ({each.outcome for each in results}, claimed(manager)) == ({"skipped"}, {"a": 30, "b": 0, "c": 0})
    assert all(
        "one of 2 volumes" in each.reason and "b: for the whole group, needs 30 GB, has room for 25" in each.reason
        for each in results
    )


@pytest.mark.parametrize("obstacle", ["attached", "snapshot", "trashed", "first fails"])
def test_one_that_cant_move_keeps_its_group_in_place(site, obstacle):
    manager = site.start({"delete_retention": 60}, a=100, b=100)
    chain(manager, 2, 1)
    {
        "attached": lambda: manager.attach_volume("v1", "vm"),
        "snapshot": lambda: manager.create_snapshot("v1"),
        "trashed": lambda: manager.delete_volume("v1"),
        "first fails": lambda: site.storage("b").fail("create_volume"),
    }[obstacle]()
    assert "moved" not in [each.outcome for each in manager.drain_pool("a")]
    assert (claimed(manager)["b"], manager.list_work(), manager.audit()) == (0, [], [])


@pytest.mark.parametrize("how", ["fails", "crashes"])
def test_a_group_that_was_split_half_way_is_joined_by_the_next_drain(site, how):
    manager = site.start(a=100, b=100, c=99)
    chain(manager, 10, 10, 10)
    if how == "fails":
        with at(Point.DRIVER_CALLED, lambda: site.storage("b").fail("create_volume"), "delete_volume"):
            assert [each.outcome for each in manager.drain_pool("a")] == ["moved", "failed", "moved"]
    else:
        interrupt("delete_volume", lambda: manager.drain_pool("a"))
    assert {each.outcome for each in manager.drain_pool("a")} == {"moved"}
    assert (where(manager), manager.list_work(), manager.audit()) == (["b"] * 3, [], [])


def test_all_of_a_groups_data_must_fit_a_thin_pool_before_any_of_it_moves(site):
    manager = site.start(a=1, b={**THIN, "size_gb": 10 / 1024}, c=20 / 1024)
    for each in chain(manager, 8 / 1024, 8 / 1024):
        site.storage("a").write_data(each.backend_name, b"x" * 6 * MIB)
    manager.drain_pool("a")
    assert (where(manager), site.storage("b").calls["create_volume"]) == (["c", "c"], 0)


def test_a_group_may_mix_attached_and_idle_volumes(site):
    scene = Scene(site)
    scene.manager.create_volume(1, same_pool_as="root")
    assert [each.outcome for each in scene.manager.drain_pool("a")] == ["moved"] * 2
    assert scene.vm.name == scene.manager.get_volume("root").backend_name != scene.volume.backend_name


def test_a_rule_can_be_removed(site):
    manager = site.start(a=100, b=100, c=100)
    first, second, third = chain(manager, 1, 1, 1)
    apart = manager.create_volume(1, "apart", different_pool_from=second)
    with pytest.raises(errors.NoValidPool, match=f"drain its pool.*capacity volume untie {first.id}"):
        manager.move_volume(first)
    assert manager.remove_affinity(second, first) == Affinities((third.id,), (apart.id,))
    assert manager.move_volume(first).pool != "a"
    cli = Shell(site)
    assert third.id in cli.text(f"--config-file {site.path} volume show v1")
    assert "Removed 2 rules" in cli.text(f"--config-file {site.path} volume untie v1")
    assert manager.move_volume(second, apart.pool).pool == apart.pool


def test_a_volume_that_was_moved_to_another_host_stays_there(site):
    hosts = {name: {"backend_host": host} for name, host in {"a": "n1", "b": "n2", "c": "n2"}.items()}
    manager = site.start(**hosts | {"b": hosts["b"] | {"size_gb": 12}, "c": hosts["c"] | {"size_gb": 50}}, shared=10)
    manager.move_volume(manager.create_volume(10, "root", host="n1"), "n2@b")
    assert [each.target for each in manager.plan_rebalance().moves] == ["n2@c"]
    assert [each.target for each in manager.drain_pool("n2@b")] == ["n2@c"]
    manager.move_volume("root", "shared")
    assert manager.move_volume("root").pool == "n2@c"


def test_a_caller_that_mirrors_by_itself_moves_a_group_one_by_one(site):
    manager = site.start(a=100, b=50, c=100)
    first, *others = chain(manager, 1, 1, 1)
    with pytest.raises(errors.NoValidPool, match="move begin --split"):
        manager.begin_move(first, "b")
    manager.commit_move(manager.begin_move(first, "b", split=True))
    for each in others:
        manager.commit_move(manager.begin_move(each, split=True))
    assert where(manager) == ["b"] * 3
