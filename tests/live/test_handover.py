"""`begin_move`, and the commit or abort that alone can end it."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from capacity import errors
from capacity.hooks import Point
from capacity.units import MIB
from tests.cli.shell import Shell
from tests.live.conftest import SPARSE
from tests.live.test_live_moves import at_step, codes, follow
from tests.support.faults import at, back_up, interrupt, raising
from tests.support.site import at_once, claimed, let_leases_run_out

SIZE_GB = 4 / 1024


def start(site):
    manager = site.start(a=site.files("a"), b=site.files("b"))
    volume = manager.attach_volume(manager.create_volume(SIZE_GB, "root", pools="a", tenant="blue"), "vm")
    with open(volume.location, "r+b") as file:
        file.write(b"data")
    return manager, volume


def mirrored(manager, volume):
    move = manager.begin_move(volume)
    with open(manager.connection_info(volume)["path"], "rb") as source, open(move.connection_info["path"], "r+b") as to:
        shutil.copyfileobj(source, to)
    return move


def files(site):
    return {path.parent.name: path.read_bytes()[:4] for path in site.folder.glob("[ab]/vol-*")}


def test_both_copies_stay_and_count_until_the_commit(any_site):
    manager, volume = start(any_site)
    move = mirrored(manager, volume)
    assert (move.volume_id, move.source, move.target, move.target_bytes) == (volume.id, "a", "b", 4 * MIB)
    let_leases_run_out(manager)
    manager = any_site.manager()
    assert (manager.reconcile(), manager.audit(), manager.list_moves(tenant="red")) == ([], [], [])
    assert manager.list_moves() == [move] and manager.list_moves()[0].connection_info == move.connection_info
    assert (claimed(manager), manager.get_quota("blue").claimed_gb) == ({"a": SIZE_GB, "b": SIZE_GB}, SIZE_GB)
    with pytest.raises(errors.NotFound):
        manager.commit_move(move, tenant="red")
    for _ in range(2):
        moved = manager.commit_move(move.id, tenant="blue")
        assert (moved.id, moved.location, moved.status) == (volume.id, move.connection_info["path"], "in-use")
    with pytest.raises(errors.Conflict, match="has been committed"):
        manager.abort_move(move)
    assert (files(any_site), claimed(manager), manager.audit()) == ({"b": b"data"}, {"a": 0, "b": SIZE_GB}, [])


def test_an_abort_can_be_repeated_and_rules_out_a_commit(any_site):
    manager, volume = start(any_site)
    move = mirrored(manager, volume)
    for _ in range(2):
        manager.abort_move(move)
    with pytest.raises(errors.Conflict, match="has been aborted"):
        manager.commit_move(move)
    assert (files(any_site), claimed(manager), manager.list_moves()) == ({"a": b"data"}, {"a": SIZE_GB, "b": 0}, [])
    assert manager.get_volume(volume).status == "in-use"


def test_of_a_commit_and_an_abort_at_once_one_wins(any_site):
    (manager, volume), other = start(any_site), any_site.manager()
    for _ in range(5):
        move = mirrored(manager, volume)
        results = at_once(lambda m=move: manager.commit_move(m), lambda m=move: other.abort_move(m))
        manager.reconcile()
        assert list(files(any_site).values()) == [b"data"] or all(isinstance(each, Exception) for each in results)
        assert any(isinstance(each, errors.CapacityError) for each in results)
        for waiting in manager.list_moves():
            manager.abort_move(waiting)


def test_meanwhile_nothing_else_changes_the_volume(site):
    manager, volume = start(site)
    move = mirrored(manager, volume)
    assert manager.attach_volume(volume, "vm").status == "moving"
    manager.detach_volume(volume, "vm")
    let_leases_run_out(manager)
    for change in (
        lambda: manager.attach_volume(volume, "other"),
        lambda: manager.extend_volume(volume, 1),
        lambda: manager.create_snapshot(volume),
        lambda: manager.create_volume(source_volume=volume),
        lambda: manager.delete_volume(volume),
        lambda: manager.forget_volume(volume, force=True),
        lambda: manager.move_volume(volume, "b"),
        lambda: manager.begin_move(volume),
        lambda: manager.keep_copy(volume, "a", volume.backend_name, force=True),
        lambda: manager.adopt_volume("b", Path(move.connection_info["path"]).name),
        lambda: manager.forget_pool("a", force=True),
        lambda: manager.forget_pool("b", force=True),
    ):
        with pytest.raises(errors.Conflict):
            change()
    assert (files(site), manager.list_moves()) == ({"a": b"data", "b": b"data"}, [move])


@pytest.mark.parametrize("force", [False, True])
def test_neither_removes_a_copy_that_is_open_or_the_only_one(site, force):
    manager, volume = start(site)
    move = mirrored(manager, volume)
    old, new = Path(volume.location), Path(move.connection_info["path"])
    for end, doomed, kept in ((manager.commit_move, old, new), (manager.abort_move, new, old)):
        with doomed.open("rb"), pytest.raises(errors.VolumeInUse):
            end(move, force=force)
        kept.rename(aside := site.folder / "aside")
        with pytest.raises(errors.Conflict, match="can only be"):
            end(move, force=force)
        aside.rename(kept)
    assert (len(files(site)), manager.list_moves()) == (2, [move])


def test_a_commit_with_no_mirror_before_it_is_refused(site):
    manager, volume = start(site)
    move = manager.begin_move(volume, "b")
    with pytest.raises(errors.Conflict, match="lacks the volume's data"):
        manager.commit_move(move)
    assert manager.commit_move(move, force=True).pool == "b"
    assert manager.commit_move(manager.begin_move(volume)).pool == "a"


@pytest.mark.parametrize(("end", "down", "pool"), [("commit_move", "a", "b"), ("abort_move", "b", "a")])
def test_a_pool_that_is_gone_for_good_takes_force(site, end, down, pool):
    manager, volume = start(site)
    move = mirrored(manager, volume)
    (site.folder / down).rename(site.folder / "gone")
    with pytest.raises(errors.BackendError, match="use --force"):
        getattr(manager, end)(move)
    getattr(manager, end)(move, force=True)
    assert manager.forget_pool(down, force=True) == []
    assert (manager.get_volume(volume).pool, files(site), manager.audit()) == (pool, {pool: b"data"}, [])


@pytest.mark.parametrize("call", ["begin_move", "commit_move", "abort_move"])
def test_a_crash_at_any_step_loses_nothing_and_can_be_ended(site, call):
    manager, volume = start(site)
    for step in range(30):
        subject = volume if call == "begin_move" else mirrored(manager, volume)
        with at_step(step, raising(KeyboardInterrupt)) as reached, contextlib.suppress(KeyboardInterrupt):
            getattr(manager, call)(subject)
        if call == "begin_move":
            assert [each.error for each in manager.reconcile()] in ([], [None])
            for move in manager.list_moves():
                assert Path(move.connection_info["path"]).exists()
                manager.abort_move(move)
        else:
            getattr(manager, call)(subject)
        assert files(site) == {manager.get_volume(volume).pool: b"data"}
        assert (manager.list_work(), manager.audit()) == ([], [])
        if not reached:
            break
    assert step >= 5


@pytest.mark.parametrize("end", ["commit_move", "abort_move", None])
@pytest.mark.parametrize("taken", ["before", "in begin", "after begin"])
def test_a_ledger_from_any_moment_removes_no_copy_that_the_caller_may_be_on(site, taken, end):
    manager, volume = start(site)
    if taken == "before":
        back_up(site)
    with at(Point.DRIVER_CALLED, lambda: taken == "in begin" and back_up(site), "create_volume"):
        move = mirrored(manager, volume)
    if taken == "after begin":
        back_up(site)
    if end:
        getattr(manager, end)(move)
    there, manager = files(site), site.put_back(site.folder / "backup.db")
    manager.reconcile()
    assert files(site) == there
    for finding in manager.audit():
        follow(site, finding.remedies[0])
    assert (files(site).get(manager.get_volume(volume).pool), manager.audit()) == (b"data", [])


def test_after_a_lost_ledger_nobody_guesses_between_the_two(site):
    mirrored(*start(site))
    site.lose_ledger()
    manager = site.manager()
    assert [bool(each.error) for pool in "ab" for each in manager.adopt_all(pool)] == [True, True]
    assert codes(manager) == ["unknown", "unknown"]


@pytest.mark.parametrize("limit", ["size_gb", "total_capacity_gb"])
def test_the_data_that_a_caller_will_mirror_stays_claimed_on_a_thin_pool(site, limit):
    manager = site.start(a=100, b={**SPARSE, limit: 10 / 1024})
    volumes = [manager.create_volume(8 / 1024, pools="a") for _ in range(2)]
    for each in volumes:
        site.storage("a").write_data(each.backend_name, b"x" * 6 * MIB)
    move = manager.begin_move(volumes[0], "b")
    manager.refresh()
    with pytest.raises(errors.NoValidPool, match="physically free"):
        manager.begin_move(volumes[1], "b")
    manager.abort_move(move)
    assert manager.begin_move(volumes[1], "b").target == "b"


def test_a_thick_target_is_thick_after_the_commit(site):
    manager, volume = start(site)
    move = manager.begin_move(volume)
    target = Path(move.connection_info["path"])
    with target.open("wb") as file:
        file.write(b"data")
        file.truncate(move.target_bytes)
    manager.commit_move(move)
    assert (target.stat().st_blocks * 512 >= 4 * MIB, files(site)) == (True, {"b": b"data"})


def test_the_commands(site):
    manager, volume = start(site)
    cli = Shell(site)
    options = f"--config-file {site.path}"
    cli.text(f"{options} volume attach root vm --exclusive --host n1 --connector '{json.dumps({'iqn': 'x'})}'")
    assert "vm on n1, exclusively" in cli.text(f"{options} volume show root")
    assert "root" in cli.text(f"{options} volume list --holder vm")
    begun = cli.json(f"{options} move begin root b")
    assert cli.json(f"{options} move list") == [begun] and begun["id"] in cli.text(f"{options} move list")
    assert "Aborted" in cli.text(f"{options} move abort {begun['id']}")
    assert "on b" in cli.text(f"{options} move commit {mirrored(manager, volume).id}")
    assert "there is no move" in cli.error(f"{options} move commit root", status=1)
    assert "JSON object" in cli.error(f"{options} volume attach root vm --connector iqn=x", status=2)


@pytest.mark.parametrize("end", ["commit_move", "abort_move"])
def test_a_copy_whose_driver_cant_tell_goes_only_on_the_callers_word(site, end):
    manager = site.start(a=10, b=10)
    move = manager.begin_move(manager.create_volume(1, pools="a"))
    for pool in "ab":
        site.storage(pool).set_in_use(site.storage(pool).volumes()[0].backend_name, None)
    with pytest.raises(errors.VolumeInUse, match="--assume-idle"):
        getattr(manager, end)(move, force=True)
    getattr(manager, end)(move, assume_idle=True)
    assert sum(claimed(manager).values()) == 1


@pytest.mark.parametrize("kind", ["file", "simulated"])
def test_no_move_begins_from_a_copy_that_is_gone(site, kind):
    manager = site.start(**{name: site.files(name) if kind == "file" else {"size_gb": 10} for name in "abc"})
    volume = manager.create_volume(0.001, pools="a")
    backup = back_up(site)
    manager.move_volume(volume, "b")
    manager = site.put_back(backup)
    with pytest.raises(errors.BackendError, match=f"{volume.backend_name} is not on a; see `capacity audit`"):
        manager.begin_move(volume, "c")
    assert (manager.list_moves(), [each.code for each in manager.audit()]) == ([], ["moved"])


def test_reconcile_never_removes_a_callers_source(site):
    manager, volume = start(site)
    move = mirrored(manager, volume)
    interrupt("delete_volume", lambda: manager.commit_move(move))
    assert all(each.error for each in manager.reconcile()) and (len(files(site)), codes(manager)) == (2, ["diverged"])
    manager.commit_move(move)
    assert (files(site), manager.audit()) == ({"b": b"data"}, [])


def test_a_target_that_is_opened_as_it_is_aborted_is_left_to_the_operator(site):
    manager, volume = start(site)
    move = mirrored(manager, volume)
    with contextlib.ExitStack() as vm:
        with at(Point.DRIVER_CALLED, lambda: vm.enter_context(open(move.connection_info["path"])), "delete_volume"):
            manager.abort_move(move)
    assert (manager.reconcile(), len(files(site)), codes(manager)) == ([], 2, ["two_copies"])


@pytest.mark.parametrize(
    ("end", "down", "code"),
    [("commit_move", "a", "diverged"), ("abort_move", "a", "two_copies"), ("abort_move", "b", "two_copies")],
)
def test_force_removes_nothing_that_it_could_not_check(site, end, down, code):
    manager, volume = start(site)
    move = mirrored(manager, volume)
    (site.folder / down).rename(site.folder / "away")
    getattr(manager, end)(move, force=True)
    (site.folder / "away").rename(site.folder / down)
    manager.refresh()
    manager.reconcile()
    assert (len(files(site)), codes(manager)) == (2, [code])


def test_a_drain_names_a_target_that_is_on_its_pool(site):
    manager, volume = start(site)
    move = manager.begin_move(volume)
    (result,) = manager.drain_pool("b")
    assert result.outcome == "failed" and move.id in result.reason
