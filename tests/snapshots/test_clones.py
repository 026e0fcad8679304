"""Clones, sets of volumes, and retypes."""

import uuid

import pytest

from capacity import errors
from capacity.hooks import Point
from tests.support.faults import at, back_up, interrupt, raising
from tests.support.site import at_once, in_mid_call, let_leases_run_out


def test_a_clone_is_an_ordinary_volume_that_pins_nothing(any_disks, kind):
    manager = any_disks.start(a={"size_gb": 100, "snapshots": kind}, b=500)
    manager.create_type("gold")
    source = any_disks.volume(10, pools="a", tenant="blue", volume_type="gold")
    snapshot = manager.create_snapshot(source)
    any_disks.write(source, b"new")
    clones = [manager.create_volume(20, "web", snapshot=snapshot), manager.create_volume(source_volume=source)]
    assert [(c.size_gb, c.tenant, c.volume_type, c.snapshot_id, c.source_volume_id) for c in clones] == [
        (20, "blue", "gold", snapshot.id, None),
        (10, "blue", "gold", None, source.id),
    ]
    assert {clone.pool for clone in clones} == {"a" if kind == "native" else "b"}
    with pytest.raises(errors.InvalidRequest, match="has 10 GB, and doesn't fit in 5"):
        manager.create_volume(5, snapshot=snapshot)
    manager.delete_volume(source, cascade=True)
    assert ([any_disks.read(clone) for clone in clones], sum(any_disks.books().values())) == ([b"old", b"new"], 30)


def test_the_requests_filters_outrank_the_sources_pool(disks):
    manager, steps = disks.start(a=100, b={"size_gb": 50, "thin_provisioning": True}), []
    source = disks.volume(10, pools="a")
    clone = manager.create_volume(source_volume=source, different_pool_from=source, progress=lambda *s: steps.append(s))
    assert (clone.pool, disks.read(clone)) == ("b", b"old")
    assert steps == sorted(steps) and steps[-1] == (clone.id, source.size_bytes, source.size_bytes)


def test_until_a_clone_is_confirmed_its_source_stays_as_it_is(any_disks):
    manager = any_disks.start(a=100, b=100)
    source = any_disks.volume(10, pools="a")
    snapshot, storage = manager.create_snapshot(source), any_disks.site.storage("a")
    with in_mid_call(storage, "clone_volume", "before", lambda: manager.create_volume(source_volume=source)):
        for call in (
            lambda: manager.delete_volume(source, cascade=True),
            lambda: manager.revert_volume(source, snapshot),
            lambda: manager.extend_volume(source, 20),
            lambda: manager.forget_volume(source),
        ):
            with pytest.raises(errors.Conflict, match="is being made from it"):
                call()
    with in_mid_call(storage, "clone_volume", "before", lambda: manager.create_volume(snapshot=snapshot)):
        for call in (lambda: manager.delete_snapshot(snapshot), lambda: manager.delete_volume(source, cascade=True)):
            with pytest.raises(errors.Conflict, match="is being made from it"):
                call()
    manager.delete_snapshot(snapshot)
    with in_mid_call(storage, "clone_volume", "before", lambda: manager.create_volume(source_volume=source)):
        with pytest.raises(errors.Conflict, match="is being made from it"):
            manager.move_volume(source)
    interrupt("clone_volume", lambda: manager.create_volume(source_volume=source))
    manager.delete_volume(source)
    assert any_disks.books() == {"a": 30, "b": 0}


def test_a_source_that_its_driver_has_doubts_about_is_cloned_all_the_same(disks):
    manager = disks.start(a=100, b=100)
    source = disks.volume(10, pools="a")
    disks.site.storage("a").fail("is_in_use", error="in_use", times=None)
    clone = manager.create_volume(source_volume=source, pools="b")
    assert (disks.read(clone), disks.books()) == (b"old", {"a": 10, "b": 10})


def test_an_attached_source_is_copied_from_a_scratch_snapshot_that_costs_its_tenant_nothing(disks):
    manager = disks.start(a=25, b=100, c={"size_gb": 20, "snapshots": "none"})
    source = manager.attach_volume(disks.volume(10, pools="a"), "vm")
    manager.set_quota("default", gb=20, snapshots=0)

    def meanwhile():
        assert disks.site.manager().get_pool("a").claimed_gb == 20
        disks.write(source, b"new")

    with at(Point.CHUNK_READ, meanwhile):
        clone = manager.create_volume(source_volume=source, pools="b")
    assert (disks.read(clone), disks.books()) == (b"old", {"a": 10, "b": 10, "c": 0})
    manager.set_quota("default", gb=-1)
    manager.create_volume(10, pools="a")
    with pytest.raises(errors.NoValidPool, match="temporary snapshot"):
        manager.create_volume(source_volume=source, pools="b")
    plain = manager.attach_volume(manager.create_volume(1, pools="c"), "vm")
    for call in (
        lambda: manager.create_volume(source_volume=plain),
        lambda: manager.create_snapshot(plain, for_tenant="x"),
    ):
        with pytest.raises(errors.VolumeInUse, match="detached from vm"):
            call()
    assert (len(manager.list_volumes()), disks.books()) == (4, {"a": 20, "b": 10, "c": 1})


def test_a_failed_clone_is_copied_to_the_next_pool(disks):
    manager = disks.start(a=100, b=50)
    source = disks.volume(10, pools="a")
    disks.site.storage("a").fail("clone_volume", error="timeout", when="late")
    clone = manager.create_volume(source_volume=source)
    disks.site.storage("a").land()
    let_leases_run_out(manager)
    manager.reconcile()
    assert (clone.pool, disks.read(clone), disks.books(), len(disks.names())) == ("b", b"old", {"a": 10, "b": 10}, 1)


def test_a_late_writer_never_reaches_the_volume_that_a_repeat_has_made(disks):
    manager, its_id = disks.start(a={"size_gb": 100, "snapshots": "none"}), uuid.uuid4()
    snapshot, other = manager.create_snapshot(disks.volume(1)), disks.site.manager()

    def take_over():
        let_leases_run_out(other)
        other.reconcile()
        assert other.get_volume(its_id).status == "error"
        disks.write(other.create_volume(snapshot=snapshot, volume_id=its_id), b"guest")

    with at(Point.CHUNK_READ, take_over):
        clone = manager.create_volume(snapshot=snapshot, volume_id=its_id)
    assert (disks.read(clone), disks.books()) == (b"guest", {"a": 3})
    manager.delete_snapshot(snapshot)
    assert manager.create_volume(snapshot=snapshot, volume_id=its_id) == clone


def test_an_old_ledger_keeps_a_clone_that_was_confirmed_since(disks, kind):
    manager = disks.start(a={"size_gb": 100, "snapshots": kind})
    source = disks.volume(1)
    with at(Point.DRIVER_CALLED, lambda: back_up(disks.site), "adopt_volume"):
        disks.write(clone := manager.create_volume(source_volume=source), b"since")
    manager = disks.restore(disks.site.folder / "backup.db")
    manager.reconcile()
    assert (manager.get_volume(clone).location, disks.read(clone), disks.books()) == (
        clone.location,
        b"since",
        {"a": 2},
    )


@pytest.mark.parametrize("pool", ["a", "b"])
def test_a_clone_can_use_a_claim(disks, pool):
    manager = disks.start(a=100, b=100)
    source, (held,) = disks.volume(10, pools="a"), manager.claim(20, pools=pool)
    clone = manager.create_volume(source_volume=source, claim=held)
    assert (clone.pool, clone.size_gb, disks.read(clone), sum(disks.books().values())) == (pool, 20, b"old", 30)


def test_a_record_that_has_gone_never_stands_for_a_volume_named_after_it(disks):
    manager = disks.start(a=100)
    manager.delete_volume(gone := manager.create_volume(1))
    manager.create_volume(1, gone.id, tenant="red")
    for call in (lambda: manager.create_volume(source_volume=gone), lambda: manager.create_snapshot(gone)):
        with pytest.raises(errors.NotFound):
            call()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"snapshot": "s", "image": "i"},
        {"image": ""},
        {"image": 7},
        {"source_volume": 7},
        {"size_gb": 1, "for_tenant": "x"},
    ],
)
def test_a_create_with_no_size_or_a_bad_source_is_refused(disks, arguments):
    with pytest.raises(errors.InvalidRequest):
        disks.start(a=10).create_volume(**arguments)


def a_set(*sizes):
    return [{"size_gb": size, "name": f"disk{at}", "volume_id": uuid.UUID(int=at + 1)} for at, size in enumerate(sizes)]


def test_a_set_is_made_whole_and_can_be_repeated(any_disks):
    manager = any_disks.start(a=60, b=50)
    snapshot = manager.create_snapshot(any_disks.volume(5, pools="a", tenant="blue"))
    wanted = [*a_set(40, 45), {"snapshot": snapshot, "volume_id": uuid.uuid4()}]
    made, again = at_once(*[lambda: manager.create_volumes(wanted, tenant="blue")] * 2)
    assert made == again == manager.create_volumes(wanted, tenant="blue")
    assert [(each.name, each.size_gb, each.tenant) for each in made[:2]] == [
        ("disk0", 40, "blue"),
        ("disk1", 45, "blue"),
    ]
    assert (any_disks.read(made[2]), sum(any_disks.books().values())) == (b"old", 100)
    with pytest.raises(errors.Conflict, match="different request"):
        manager.create_volumes(a_set(1), tenant="blue")


def test_a_set_that_is_refused_or_fails_leaves_nothing_and_spares_what_was_there(disks):
    manager = disks.start(a=100)
    (first,) = manager.create_volumes(a_set(10))
    with pytest.raises(errors.NoValidPool):
        manager.create_volumes(a_set(10, 50, 50))
    with at(Point.DRIVER_CALLED, raising(errors.BackendError("no")), "create_volume", skip=1):
        with pytest.raises(errors.CreateFailed, match="no volume of the set"):
            manager.create_volumes(a_set(10, 20, 30))
    assert (manager.list_volumes(), disks.books(), disks.names()) == ([first], {"a": 10}, {first.backend_name})
    assert manager.get_quota("default").claimed_volumes == 1


def test_a_clone_that_its_caller_stops_after_a_failed_attempt_leaves_no_record(disks):
    manager = disks.start(a={"size_gb": 50, "snapshots": "none"}, b=100)
    source = disks.volume(10, pools="a")
    disks.site.storage("b").fail("create_volume")
    with pytest.raises(ZeroDivisionError):
        manager.create_volume(source_volume=source, progress=lambda *_: 1 / 0)
    assert ([each.id for each in manager.list_volumes()], disks.names()) == ([source.id], {source.backend_name})
    assert manager.get_quota("default").claimed_volumes == 1


def test_a_set_is_rescheduled_whole(disks):
    manager = disks.start(a=100, b=60)
    disks.site.storage("a").fail("create_volume", when="after")
    assert [each.pool for each in manager.create_volumes(a_set(20, 30))] == ["b", "b"]
    assert (disks.books(), disks.names()) == ({"a": 0, "b": 50}, set())


def test_a_set_that_is_interrupted_between_its_tags_has_no_survivor(disks):
    manager = disks.start(a=100)
    interrupt("adopt_volume", lambda: manager.create_volumes(a_set(10, 20)), Point.DRIVER_ANSWERED)
    manager.reconcile()
    assert ([each.status for each in manager.list_volumes()], disks.books()) == (["error"] * 2, {"a": 0})
    assert [each.status for each in manager.create_volumes(a_set(10, 20))] == ["available"] * 2


@pytest.mark.parametrize(
    "wanted", [[], "ab", [7], [{}], [{"size_gb": 1, "nmae": "x"}], [{"size_gb": 1, "tenant": "red"}], a_set(1) * 2]
)
def test_a_malformed_set_is_refused(disks, wanted):
    with pytest.raises(errors.InvalidRequest):
        disks.start(a=10).create_volumes(wanted, tenant="blue")


def test_a_retype_swaps_legs_in_place_or_moves(any_disks):
    gold = {"size_gb": 100, "total_iops": 1000, "extra_capabilities": '{"tier": "gold"}'}
    manager = any_disks.start(a={"size_gb": 10, "total_iops": 100}, b=gold)
    for name, specs in {
        "slow": {"resources:iops": "20"},
        "quick": {"resources:iops_per_gb": "10"},
        "quicker": {"resources:iops": "500"},
        "gold": {"tier": "gold"},
        "nowhere": {"tier": "tin"},
    }.items():
        manager.create_type(name, specs)

    def retyped(name):
        now = manager.retype_volume(volume, name)
        assert (now.volume_type, any_disks.read(now)) == (name, b"old")
        return now.pool, [pool.resources["iops"]["claimed"] for pool in manager.list_pools()]

    volume = manager.attach_volume(any_disks.volume(10, pools="a"), "vm")
    assert (retyped("quick"), retyped("slow")) == (("a", [100, 0]), ("a", [20, 0]))
    with pytest.raises(errors.VolumeInUse):
        retyped("gold")
    manager.detach_volume(volume, "vm")
    with pytest.raises(errors.NoValidPool):
        retyped("nowhere")
    assert manager.get_volume(volume).volume_type == "slow"
    assert (retyped("quicker"), retyped("gold")) == (("b", [0, 500]), ("b", [0, 0]))
    with pytest.raises(errors.NoValidPool, match="tier"):
        manager.move_volume(volume, "a")
    manager.delete_type("quicker")
    assert any_disks.books() == {"a": 0, "b": 10}


@pytest.mark.parametrize("call", ["move", "extend"])
def test_a_retype_is_not_lost_to_a_rival_that_read_the_old_type(disks, call):
    manager = disks.start(a={"size_gb": 100, "total_iops": 100}, b={"size_gb": 100, "total_iops": 10})
    manager.create_type("gold", {"resources:iops_per_gb": "100"})
    volume, other = disks.volume(1, pools="a"), disks.site.manager()
    with at(Point.DECIDED, lambda: other.retype_volume(volume, "gold")), pytest.raises(errors.Conflict):
        manager.move_volume(volume, "b") if call == "move" else manager.extend_volume(volume, 2)
    assert disks.books() == {"a": 1, "b": 0}


def test_a_refused_retype_says_why_its_own_pool_will_not_do(disks):
    manager = disks.start(a={"size_gb": 100, "total_iops": 10})
    manager.create_type("gold", {"resources:iops": "100"})
    with pytest.raises(errors.NoValidPool, match=r"a: .*IOPS"):
        manager.retype_volume(disks.volume(1), "gold")


def test_a_repeat_may_spell_out_its_sources_size(disks):
    manager = disks.start(a=100)
    source = disks.volume(10)
    for sizes in ((None, 10), (10, None)):
        ids = {"volume_id": uuid.uuid4(), "source_volume": source}
        first, second = (manager.create_volume(size, **ids) for size in sizes)
        assert first == second
        with pytest.raises(errors.Conflict, match="different request"):
            manager.create_volume(11, **ids)


def test_explain_suggests_no_size_below_the_sources(disks):
    manager = disks.start(a=100)
    large, small = disks.volume(50), disks.volume(10)
    assert not any("ask for" in each for each in manager.explain(source_volume=large).suggestions)
    assert "ask for 40 GB" in manager.explain(50, source_volume=small).suggestions[0]


def test_a_bad_member_of_a_set_is_named(disks):
    with pytest.raises(errors.InvalidRequest, match="volume 2 of the set: a size"):
        disks.start(a=100).create_volumes([{"size_gb": 1}, {"size_gb": -1}])
