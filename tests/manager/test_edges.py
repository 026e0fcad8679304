import inspect
import itertools
import sys
import threading

import mock
import pytest

from capacity import VolumeManager, errors
from capacity.hooks import Point
from capacity.ledger.database import Database
from tests.support.faults import at
from tests.support.site import at_once, let_leases_run_out

NONSENSE = {
    "different_pool_from=0": lambda m: m.create_volume(1, different_pool_from=0),
    "same_pool_as=False": lambda m: m.claim(1, same_pool_as=False),
    "same_pool_as=''": lambda m: m.explain(1, same_pool_as=""),
    "different_pool_from={}": lambda m: m.create_volume(1, different_pool_from={}),
    "pools=0": lambda m: m.create_volume(1, pools=0),
    "pools={'a': 0}": lambda m: m.create_volume(1, pools={"a": 0}),
    "volume_type=0": lambda m: m.create_volume(1, volume_type=0),
    "metadata=0": lambda m: m.create_volume(1, metadata=0),
    "claim=0": lambda m: m.create_volume(1, claim=0),
    "assume_idle='no'": lambda m: m.move_volume("v", assume_idle="no"),
    "progress=0": lambda m: m.drain_pool("a", progress=0),
    "force='no'": lambda m: m.forget_pool("b", force="no"),
    "force=1": lambda m: m.forget_volume("v", force=1),
    "wait=None": lambda m: m.list_pools(wait=None),
    "refresh(0)": lambda m: m.refresh(0),
    "apply_plan({})": lambda m: m.apply_plan({}),
    "background='no'": lambda m: VolumeManager(m.config, background="no"),
    "threads=0": lambda m: VolumeManager(m.config, threads=0),
}


def test_an_argument_that_makes_no_sense_is_an_error_and_changes_nothing(site):
    manager = site.start(a=10, b=5)
    volume = manager.create_volume(1, "v")
    for name, call in NONSENSE.items():
        with pytest.raises(errors.InvalidRequest):
            call(manager)
            pytest.fail(name)
    assert (manager.list_volumes(), [pool.state for pool in manager.list_pools()]) == ([volume], ["up", "up"])


def test_every_call_on_a_closed_manager_is_refused(site):
    manager = site.start(a=10)
    manager.close()
    calls = [
        name for name in dir(VolumeManager) if name[0] != "_" and name not in ("close", "from_config", "acting_as")
    ]
    for name in calls:
        call = getattr(manager, name)
        required = [
            p
            for p in inspect.signature(call).parameters.values()
            if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        with pytest.raises(errors.Conflict, match="closed"):
            call(*(1 if parameter.name == "size_gb" else "a" for parameter in required))
    assert len(calls) > 30


def test_volumes_are_listed_by_any_name_that_placement_takes(any_site):
    manager = any_site.start(a={"size_gb": 10, "pools": "x, y", "backend_host": "h"}, b=10)
    x, y, _ = (manager.create_volume(1, pools=name) for name in ("a#x", "a#y", "b"))
    assert [manager.list_volumes(pool=name) for name in ("a", "h@a", "a#y", "h@a#x")] == [[x, y], [x, y], [y], [x]]
    with pytest.raises(errors.NotFound):
        manager.list_volumes(pool="a#z")


def test_a_type_is_not_deleted_under_a_claim_until_that_expires(any_site):
    manager = any_site.start(a=10)
    manager.create_type("gold")
    manager.claim(1, volume_type="gold")
    with pytest.raises(errors.Conflict, match="claims have it"):
        manager.delete_type("gold")
    let_leases_run_out(manager)
    manager.delete_type("gold")
    assert manager.list_types() == []


@pytest.mark.parametrize("call", ["claim", "create_volume"])
def test_a_type_that_is_deleted_after_the_decision_is_not_used(any_site, call):
    manager = any_site.start(a=10)
    manager.create_type("gold")
    with (
        at(Point.DECIDED, lambda: any_site.manager().delete_type("gold")),
        pytest.raises(errors.NotFound, match="gold"),
    ):
        getattr(manager, call)(1, volume_type="gold")
    assert (manager.list_volumes(), manager.list_work()) == ([], [])


SHARED = {"size_gb": 1000, "store": "disk"}


def test_a_pool_and_its_store_mates_are_never_missing_while_their_figures_change(site):
    manager, done, before_s = site.start(a=SHARED, b=SHARED), threading.Event(), sys.getswitchinterval()
    manager.refresh()
    cache = manager._parts.cache

    def change():
        try:
            for _ in range(100):
                manager.claim(1)
        finally:
            done.set()

    def count_gaps():
        return sum(
            cache.get("a") is None or cache.with_store_mates("a") != {"a", "b"}
            for _ in itertools.takewhile(lambda _: not done.is_set(), range(10**9))
        )

    sys.setswitchinterval(1e-6)
    try:
        assert at_once(change, count_gaps)[1] == 0
    finally:
        sys.setswitchinterval(before_s)


def test_a_plan_that_could_compare_nothing_is_not_balanced(site):
    manager = site.start(a=10, b=10)
    manager.disable_pool("b")
    assert not manager.plan_rebalance().balanced


def test_a_volume_that_moves_while_its_connection_is_looked_up_is_a_conflict(site):
    manager, other = site.start(a=10, b=10), site.manager()
    volume, real = manager.create_volume(1, pools="a"), Database.read

    def moving_after_the_first(db, step, *args):
        found = real(db, step, *args)
        patch.stop()
        other.move_volume(volume, "b")
        return found

    (patch := mock.patch.object(Database, "read", moving_after_the_first)).start()
    with pytest.raises(errors.Conflict, match="just been changed"):
        manager.connection_info(volume)
