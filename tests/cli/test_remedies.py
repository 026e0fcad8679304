"""Every remedy that `audit` offers is run as it is printed, and must settle its finding."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from capacity import errors
from capacity.hooks import Point
from capacity.manager import admin
from tests.support.drivers import UNTAGGED
from tests.support.faults import at, back_up, interrupt, raising
from tests.support.site import let_leases_run_out, sql

SIZE_GB = 2 / 1024


class Scene:
    """The folders a and b, and the volume web on a, which begins with `old`."""

    def __init__(self, site):
        self.site = site
        self.manager = site.start(a=site.files("a"), b=site.files("b"), c=10)
        self.web = self.manager.create_volume(SIZE_GB, "web", pools="a")
        self.write(self.web, b"old")

    def write(self, volume, data):
        with open(volume.location, "r+b") as file:
            file.write(data)

    def attach(self):
        self.manager.attach_volume(self.web, "-vm 'one'", exclusive=True, host="-n 1", connector={"a": "it's"})

    def restore(self):
        self.manager = self.site.put_back(self.site.folder / "backup.db")

    def move(self, back_up_in_mid_copy=False, source_stays=False):
        with ExitStack() as reading:

            def in_mid_copy():
                if back_up_in_mid_copy:
                    back_up(self.site)
                if source_stays:
                    reading.enter_context(open(self.web.location, "rb"))

            with at(Point.CHUNK_READ, in_mid_copy):
                moved = self.manager.move_volume(self.web, "b")
        self.write(moved, b"new")

    def retag(self):
        back_up(self.site)
        self.site.lose_ledger()
        other = self.site.manager()
        for pool in "abc":
            other.adopt_all(pool)
        self.restore()

    def fail_create(self, error="error", when="after"):
        storage = self.site.storage("c")
        storage.fail("create_volume", error=error, when=when)
        storage.fail("delete_volume", times=None)
        with pytest.raises(errors.CreateFailed):
            self.manager.create_volume(1, pools="c")
        storage.heal()
        let_leases_run_out(self.manager)

    def contents(self):
        """Of web, as the ledger has it, and of every file in the two pools."""
        volumes = self.manager.list_volumes(name="web")
        start = Path(volumes[0].location).read_bytes()[:3].decode() if volumes and volumes[0].location else None
        return start, sorted(path.read_bytes()[:3].decode() for path in self.site.folder.glob("[ab]/[!.]*"))


def missing(s):
    s.attach()
    os.unlink(s.web.location)


def cut_down(s):
    os.truncate(s.web.location, 1 << 20)


def cut_down_on_a_disabled_pool(s):
    cut_down(s)
    s.manager.disable_pool("a")


def grown(s):
    s.attach()
    os.truncate(s.web.location, 3 << 20)


def retagged(s):
    s.retag()


def retagged_in_mid_delete(s):
    interrupt("delete_volume", lambda: s.manager.delete_volume(s.web))
    s.retag()


def retagged_before_its_cleanup(s):
    s.fail_create()
    back_up(s.site)
    s.site.lose_ledger()
    s.site.manager().adopt_all("c")
    s.restore()


def untagged(s):
    shutil.copyfile(s.web.location, s.site.folder / "plain")
    os.replace(s.site.folder / "plain", s.web.location)


def transferred_after_the_backup(s):
    s.manager.attach_volume(s.web, "vm", exclusive=True)
    back_up(s.site)
    s.manager.transfer_volume(s.manager.detach_volume(s.web, "vm"), "red")
    s.restore()


def moved_after_the_backup(s):
    back_up(s.site)
    s.move()
    s.restore()


def created_again_after_the_backup(s):
    s.manager.delete_volume(s.web)
    request = {"name": "web", "pools": "a", "volume_id": s.web.id}
    with (
        at(Point.DRIVER_ANSWERED, raising(errors.BackendError("no")), "create_volume"),
        pytest.raises(errors.CreateFailed),
    ):
        s.manager.create_volume(SIZE_GB, **request)
    back_up(s.site)
    s.write(s.manager.create_volume(SIZE_GB, **request), b"new")
    s.restore()


def moved_after_the_backup_with_its_source_left(s):
    back_up(s.site)
    s.move(source_stays=True)
    s.restore()
    s.attach()


def backed_up_in_mid_move(s):
    s.move(back_up_in_mid_copy=True)
    s.restore()
    s.manager.reconcile()


def backed_up_in_mid_move_with_its_source_left(s):
    s.move(back_up_in_mid_copy=True, source_stays=True)
    s.restore()
    s.manager.reconcile()


def source_written_after_the_move(s):
    s.move(source_stays=True)
    s.write(s.web, b"src")
    s.manager.reconcile()


def source_written_after_its_delete_was_sent(s):
    interrupt("delete_volume", lambda: s.manager.move_volume(s.web, "b"))
    s.write(s.web, b"src")
    s.manager.reconcile()


def made_after_the_backup(s):
    back_up(s.site)
    s.manager.create_volume(1, pools="c")
    s.restore()


def copied_under_an_awkward_name(s):
    subprocess.run(["cp", "-a", s.web.location, s.site.folder / "a" / "--all $(x) 'y'"], check=True)


def interrupted_extend(s):
    interrupt("extend_volume", lambda: s.manager.extend_volume(s.web, 2 * SIZE_GB))


def interrupted_move(s):
    interrupt("create_volume", lambda: s.manager.move_volume(s.web, "b"), Point.DRIVER_ANSWERED)


def mirrored(scene):
    move = scene.manager.begin_move(scene.web, "b")
    with open(move.connection_info["path"], "r+b") as file:
        file.write(b"new")
    back_up(scene.site)
    return move


def vm_died_at_the_pivot(scene):
    mirrored(scene)
    sql(scene.manager, "UPDATE claims SET state = 'pivoting', disputed = 1 WHERE state = 'handed_over'")
    let_leases_run_out(scene.manager)


def committed_after_the_backup(scene):
    scene.manager.commit_move(mirrored(scene))
    scene.restore()


def aborted_after_the_backup(scene):
    scene.manager.abort_move(mirrored(scene))
    scene.restore()


def interrupted_detach(scene):
    site = scene.site
    scene.manager = site.start(a=site.files("a"), b=site.files("b"), c={"maps_volumes": True})
    volume = scene.manager.attach_volume(scene.manager.create_volume(1, pools="c"), "vm", connector={})
    interrupt("disconnect_volume", lambda: scene.manager.detach_volume(volume, "vm"))


def failed_cleanup(s):
    s.fail_create()


def late_create(s):
    s.fail_create("timeout", "late")
    s.manager.reconcile()
    s.site.storage("c").land()


def down(s):
    s.manager.create_volume(1, pools="c")
    s.site.storage("c").fail("get_capacity_info", times=None)


def renamed_by_hand(s):
    os.rename(s.web.location, s.site.folder / "b" / "web.img")


def section_renamed_after_the_backup(s):
    s.site.close()
    s.manager = s.site.start(new=s.site.files("a"), b=s.site.files("b"), c=10)


def restored_in_mid_delete_from_ledger_0001(s):
    interrupt("delete_volume", lambda: s.manager.delete_volume(s.web))
    sql(s.manager, "UPDATE claims SET delete_ids = NULL")
    admin.restore_ledger(s.site.config(), back_up(s.site), replace=True)
    assert s.manager.reconcile()[0].error


def with_trash(s):
    s.manager = s.site.start({"delete_retention": 3600}, a=s.site.files("a"), b=s.site.files("b"), c=10)


def undeleted_after_the_backup(s):
    with_trash(s)
    s.manager.delete_volume(s.web)
    back_up(s.site)
    s.write(s.manager.undelete_volume(s.web), b"new")
    s.restore()


def deleted_after_the_backup(s):
    with_trash(s)
    back_up(s.site)
    s.manager.delete_volume(s.web)
    s.restore()


def missing_and_protected(s):
    s.manager.update_volume(s.web, protected=True)
    missing(s)


def snapshot_missing(s):
    os.unlink(s.manager.create_snapshot(s.web).location)


def snapshot_cut_down(s):
    os.truncate(s.manager.create_snapshot(s.web).location, 1 << 20)


def snapshot_taken_after_the_backup(s):
    back_up(s.site)
    s.manager.create_snapshot(s.web)
    s.restore()


def interrupted_revert(s):
    snapshot = s.manager.create_snapshot(s.web)
    s.write(s.web, b"new")
    interrupt("revert_volume", lambda: s.manager.revert_volume(s.web, snapshot))


def reverted_in_part_after_the_backup(s):
    snapshot = s.manager.create_snapshot(s.web)
    back_up(s.site)
    interrupt("revert_volume", lambda: s.manager.revert_volume(s.web, snapshot))
    (scratch,) = {path.name for path in (s.site.folder / "a").glob("vol-*")} - {s.web.backend_name}
    (s.site.folder / "a" / scratch).unlink()
    admin.restore_ledger(s.site.config(), s.site.folder / "backup.db", replace=True)


def cloned_without_tags_at_the_backup(s):
    s.manager = s.site.start(a=s.site.files("a"), b=s.site.files("b"), c=UNTAGGED | {"size_gb": 10})
    with at(Point.CHUNK_READ, lambda: back_up(s.site)):
        s.manager.create_volume(source_volume=s.web, pools="c")
    admin.restore_ledger(s.site.config(), s.site.folder / "backup.db", replace=True)


def nearly_written(s):
    thin = {"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 2}
    s.manager = s.site.start(a=s.site.files("a"), b=s.site.files("b"), c=10, d=thin, e=thin)
    for _ in range(3):
        s.site.storage("d").write(s.manager.create_volume(40, pools="d").backend_name, 30)


def edited(statement):
    return lambda s: sql(s.manager, statement)


OLD, NEW, NOTHING = ("old", ["old"]), ("new", ["new"]), (None, [])
#: The fault, its finding, and what is left after each of that finding's remedies. None where another case runs it.
CASES = {
    fault.__name__: (fault, *rest)
    for fault, *rest in [
        (missing, "missing", [NOTHING]),
        (nearly_written, "nearly_written", [OLD, OLD]),
        (cut_down, "wrong_size", [OLD, OLD]),
        (cut_down_on_a_disabled_pool, "wrong_size", [OLD, OLD]),
        (grown, "wrong_size", [OLD]),
        (retagged, "wrong_tags", [OLD, (None, ["old"])]),
        (retagged_in_mid_delete, "wrong_tags", [OLD, (None, ["old"])]),
        (retagged_before_its_cleanup, "wrong_tags", [OLD]),
        (untagged, "wrong_tags", [OLD, (None, ["old"])]),
        (transferred_after_the_backup, "wrong_tenant", [OLD, OLD]),
        (moved_after_the_backup, "moved", [NEW]),
        (created_again_after_the_backup, "moved", [NEW]),
        (moved_after_the_backup_with_its_source_left, "two_copies", [OLD, NEW, ("old", ["new", "old"])]),
        (backed_up_in_mid_move, "only_copy", [NEW]),
        (backed_up_in_mid_move_with_its_source_left, "diverged", [OLD, NEW]),
        (source_written_after_the_move, "diverged", [NEW, ("src", ["src"])]),
        (source_written_after_its_delete_was_sent, "diverged", [OLD, ("src", ["src"])]),
        (made_after_the_backup, "unknown", [OLD]),
        (copied_under_an_awkward_name, "unknown", [("old", ["old", "old"])]),
        (interrupted_extend, "interrupted", [OLD]),
        (interrupted_move, "stalled_move", [OLD]),
        (vm_died_at_the_pivot, "undecided_move", [NEW, OLD]),
        (committed_after_the_backup, "only_copy", [NEW]),
        (aborted_after_the_backup, "stalled_move", [OLD]),
        (interrupted_detach, "leftover_mapping", [OLD]),
        (failed_cleanup, "awaiting_cleanup", [OLD]),
        (late_create, "late_copy", [OLD]),
        (down, "unreachable", [OLD, OLD]),
        (section_renamed_after_the_backup, "unreachable", [OLD]),
        (renamed_by_hand, "missing", [None, OLD]),
        (restored_in_mid_delete_from_ledger_0001, "unconfirmed_delete", [NOTHING, OLD]),
        (undeleted_after_the_backup, "unconfirmed_purge", [NEW, NOTHING]),
        (deleted_after_the_backup, "marked_as_deleted", [OLD, (None, ["old"])]),
        (missing_and_protected, "missing", [NOTHING]),
        (snapshot_missing, "missing", [OLD]),
        (snapshot_cut_down, "wrong_size", [("old", ["old", "old"])] * 2),
        (snapshot_taken_after_the_backup, "unknown", [("old", ["old", "old"])]),
        (interrupted_revert, "interrupted", [("old", ["old", "old"]), None]),
        (reverted_in_part_after_the_backup, "marked_for_revert", [("old", ["old", "old"])]),
        (cloned_without_tags_at_the_backup, "unconfirmed_create", [OLD, OLD]),
    ]
} | {
    "total": (edited("UPDATE budgets SET claimed = 7 WHERE resource = 'tenant_space'"), "wrong_total", [OLD]),
    "leg": (edited("UPDATE legs SET amount = 7 WHERE resource = 'space'"), "wrong_claim", [OLD]),
    "size": (edited("UPDATE volumes SET size_bytes = 7"), "wrong_claim", [OLD]),
}


def run(shell, remedy):
    for command in remedy["commands"]:
        shell.text(command.removeprefix("capacity "))


@pytest.mark.parametrize(
    ("case", "choice"),
    [(case, choice) for case, (_, _, ends) in CASES.items() for choice, end in enumerate(ends) if end],
)
@pytest.mark.slow
def test_a_remedy_settles_its_finding(shell, case, choice):
    fault, code, ends = CASES[case]
    fault(scene := Scene(shell.site))

    def holders():
        return [scene.manager.list_attachments(volume) for volume in scene.manager.list_volumes(name="web")]

    attachments = holders() or [[]]
    (finding,) = (each for each in shell.json("audit", status=4) if each["code"] == code)
    assert len(finding["remedies"]) == len(ends)
    remedy = finding["remedies"][choice]
    assert all(f"`{command}`" in finding["advice"] for command in remedy["commands"])
    if remedy["purpose"] == "Once it answers again":
        shell.site.storage("c").heal()
    if remedy["purpose"].startswith("Once you have added space"):
        shell.site.storage("d").resize(200)
    run(shell, remedy)
    assert (scene.manager.audit(), scene.contents()) == ([], ends[choice])
    assert holders() in (attachments, [])


def test_a_volume_whose_claim_was_lost_is_found_again_in_two_steps(shell):
    scene = Scene(shell.site)
    sql(scene.manager, "DELETE FROM claims")
    for code in ("wrong_claim", "moved"):
        (finding,) = (each for each in shell.json("audit", status=4) if each["code"] == code)
        run(shell, finding["remedies"][0])
    assert (scene.manager.audit(), scene.contents(), scene.manager.get_quota("default").claimed_volumes) == ([], OLD, 1)


def test_every_kind_of_finding_has_a_case_here_and_a_row_in_the_manual():
    root = Path(__file__).parents[2]
    source = "".join(
        (root / "capacity" / name).read_text()
        for name in ("recovery/auditor.py", "recovery/stalled_work.py", "ledger/checks.py")
    )
    found = set(re.findall(r'(?:finding\(|about\(\s*claim,|Damage\()\s*"(\w+)"', source))
    manual = (root / "docs/operations.md").read_text()
    assert found == {code for _, code, _ in CASES.values()}
    assert [code for code in found if f"`{code}`" not in manual] == []


def test_commands_are_printed_whole_on_a_narrow_terminal(shell):
    moved_after_the_backup_with_its_source_left(Scene(shell.site))
    (finding,) = shell.json("audit", status=4)
    lines = [line.strip() for line in shell.text("audit", status=4, terminal=True).splitlines()]
    assert all(command in lines for remedy in finding["remedies"] for command in remedy["commands"])
