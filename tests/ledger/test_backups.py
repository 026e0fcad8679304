import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from capacity import errors
from capacity.auth.tokens import Tokens
from capacity.hooks import Point
from capacity.ledger import schema
from capacity.manager import admin
from tests.support.faults import at, back_up
from tests.support.site import claimed, fill, sql


def furnished(site):
    manager = site.start(a=100, b={"size_gb": 50, "thin_provisioning": True, "max_over_subscription_ratio": 2})
    manager.create_type("gold", {"resources:iops": "5"}, description="fast 😀")
    manager.set_quota("équipe", gb=70, volumes=9)
    web = manager.create_volume(10, "wéb 😀", tenant="équipe", volume_type="gold", metadata={"k": "v"}, pools="a")
    manager.create_volume(20, "db", tenant="équipe", different_pool_from=web)
    manager.attach_volume(web, "vm-1")
    manager.claim(5, pools="a")
    manager.disable_pool("b")
    return manager


def all_that_users_see(manager):
    pools = [(pool.name, pool.state, pool.claimed_gb, pool.room_gb) for pool in manager.refresh()]
    return manager.list_volumes(), manager.list_types(), manager.list_quotas(), manager.list_work(), pools


def dump(manager):
    return [sorted(map(repr, sql(manager, f"SELECT * FROM {table}"))) for table in schema.metadata.tables]


def restore(site, file, **keywords):
    return admin.restore_ledger(site.config(), file, **keywords)


def tokens(site):
    return closing(Tokens(site.config()))


def test_a_ledger_goes_from_sqlite_to_any_database_and_back_whole(any_site):
    url, any_site.url = any_site.url, "sqlite:///first.db"
    before = all_that_users_see(furnished(any_site))
    backends = {"a": 100, "b": {"size_gb": 50, "thin_provisioning": True, "max_over_subscription_ratio": 2}}
    for number, next_url in enumerate([url, "sqlite:///last.db"]):
        backup = back_up(any_site, f"{number}.db")
        assert (stat.S_IMODE(backup.stat().st_mode), list(any_site.folder.glob(f"*{number}.db*"))) == (0o600, [backup])
        any_site.url = next_url
        any_site.write(**backends)
        assert restore(any_site, backup).volumes == 2
        manager = any_site.manager()
        assert (all_that_users_see(manager), manager.audit()) == (before, [])
        manager.enable_pool("b")
        with pytest.raises(errors.NoValidPool, match="must be apart"):
            manager.move_volume("db", "a")
        manager.disable_pool("b")


def test_a_restored_ledger_gives_out_new_ids(any_site):
    url, any_site.url = any_site.url, "sqlite:///first.db"
    furnished(any_site)
    backup, any_site.url = back_up(any_site), url
    any_site.write(a=100, c=7)
    restore(any_site, backup)
    manager = any_site.manager()
    assert (manager.create_volume(7, pools="c", tenant="new").pool, claimed(manager)["a"]) == ("c", 15)


def test_a_ledger_that_holds_anything_is_replaced_only_when_asked(any_site):
    manager = furnished(any_site)
    backup = back_up(any_site)
    late = manager.create_volume(1, "late")
    any_site.close()
    before = dump(manager)
    with pytest.raises(errors.Conflict, match="--replace"):
        restore(any_site, backup)
    assert dump(manager) == before
    restore(any_site, backup, replace=True)
    assert [(f.code, f.backend_name) for f in any_site.manager().audit()] == [("unknown", late.backend_name)]


def test_a_restore_that_fails_part_way_changes_nothing(any_site):
    manager = furnished(any_site)
    backup = back_up(any_site)
    manager.create_volume(1, "late")
    any_site.close()
    before = dump(manager)
    with closing(sqlite3.connect(backup)) as db, db:
        # The last table to be loaded gets a row that the ledger's own schema forbids.
        db.execute("DROP TABLE volume_types")
        db.execute("CREATE TABLE volume_types AS SELECT 'x' id, NULL name, NULL description, '{}' extra_specs")
    with pytest.raises(errors.LedgerError, match="rejected"):
        restore(any_site, backup, replace=True)
    assert dump(manager) == before


def test_a_backup_of_a_server_is_of_one_moment(any_site):
    manager = furnished(any_site)
    with ThreadPoolExecutor(1) as threads:
        work = threads.submit(lambda: [manager.delete_volume(manager.create_volume(1)) for _ in range(15)])
        backups = [back_up(any_site, f"{number}.db") for number in range(3)]
        work.result()
    for backup in backups:
        any_site.url = f"sqlite:///{backup.name}"
        any_site.write(a=100)
        assert admin.recount_ledger(any_site.config()) == 0


def test_a_revoked_token_never_comes_back(any_site):
    any_site.write(a=1)
    with tokens(any_site) as issued:
        kept, revoked = issued.create("kept"), issued.create("revoked")
        backup = back_up(any_site)
        issued.revoke(revoked.id)
        later = issued.create("later")
        assert restore(any_site, backup, replace=True, keep_tokens=True).tokens_left_out == 1
        assert [token.id for token in issued.list()] == [kept.id, later.id]
        for token in (kept, later):
            issued.revoke(token.id)
        restore(any_site, backup, replace=True, keep_tokens=True)
        assert issued.list() == []


def test_a_new_ledger_takes_the_backups_tokens_only_when_asked(site):
    site.write(a=1)
    with tokens(site) as issued:
        token = issued.create("blue")
    backup = back_up(site)
    site.lose_ledger()
    for keep_tokens in (False, True):
        restore(site, backup, replace=keep_tokens, keep_tokens=keep_tokens)
        with tokens(site) as issued:
            assert bool(issued.authenticate(token.token)) == keep_tokens


def test_a_manager_that_was_running_follows_a_restore_and_claims_nothing_twice(any_site):
    manager = any_site.start(a=100)
    manager.refresh()
    backup = back_up(any_site)
    manager.create_volume(60, tenant="blue")
    with at(Point.DECIDED, lambda: restore(any_site, backup, replace=True)), pytest.raises(errors.NoValidPool):
        # With the ledger's totals, 30 fits before the restore and after it. The volume that it has lost counts too.
        any_site.storage("a").put("theirs", 20)
        manager.create_volume(30, tenant="blue")
    any_site.manager().set_quota("red", gb=1)
    assert fill(manager, 10, tenant="blue") == 20
    assert [(quota.tenant, quota.claimed_gb) for quota in manager.list_quotas()] == [("blue", 20), ("red", 0)]


def test_a_process_whose_ledger_was_replaced_by_another_stops(site):
    site.start(a=10).refresh()
    backup = back_up(site)
    site.lose_ledger()
    manager = site.manager()
    manager.refresh()
    restore(site, backup, replace=True)
    for call in (manager.ping, lambda: manager.create_volume(1)):
        with pytest.raises(errors.LedgerUnavailable, match="restart it"):
            call()


def test_work_that_was_in_flight_is_overdue_at_once(site):
    manager = site.start(a=10)
    with at(Point.DRIVER_CALLED, lambda: back_up(site), "create_volume"):
        manager.create_volume(1)
    restore(site, site.folder / "backup.db", replace=True)
    assert [repair.action for repair in manager.reconcile()] == ["finish a create"]


def test_a_damaged_ledger_is_put_aside(site):
    site.start(a=10).create_volume(1, "db")
    backup = back_up(site)
    site.lose_ledger()
    (site.folder / "state" / "ledger.db").write_bytes(b"rubbish" * 1000)
    with pytest.raises(errors.Conflict, match="damaged"):
        restore(site, backup)
    shutil.copy(backup, spoilt := site.folder / "spoilt.db")
    edit("DROP TABLE affinities")(spoilt)
    with pytest.raises(errors.LedgerError):
        restore(site, spoilt, replace=True)
    assert [path.read_bytes()[:7] for path in site.folder.glob("state/ledger.db*")] == [b"rubbish"]
    assert restore(site, backup, replace=True).damaged_file.read_bytes() == b"rubbish" * 1000
    assert site.manager().get_volume("db").size_gb == 1


def edit(statement):
    def spoil(file):
        with closing(sqlite3.connect(file)) as db, db:
            db.execute(statement)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file.unlink(), "no backup at"),
        (lambda file: file.write_bytes(b""), "holds no ledger"),
        (lambda file: file.write_text("-- PostgreSQL database dump\n" * 99), "not a whole file from"),
        (lambda file: file.write_bytes(file.read_bytes()[:50_000]), "not a whole file from"),
        (edit("UPDATE alembic_version SET version_num = '9999'"), "upgrade capacity"),
        (edit("DELETE FROM ledger"), "can't be restored"),
        (edit("DROP TABLE affinities"), "affinities"),
    ],
)
def test_a_file_that_is_no_whole_backup_is_refused_and_changes_nothing(site, spoil, words):
    manager = site.start(a=10)
    volume = manager.create_volume(1)
    spoil(backup := back_up(site))
    with pytest.raises(errors.CapacityError, match=words):
        restore(site, backup, replace=True)
    assert manager.list_volumes() == [volume]


def test_the_ledger_is_not_restored_from_itself(site):
    site.start(a=10)
    with pytest.raises(errors.InvalidRequest, match="itself"):
        restore(site, site.folder / "state" / "ledger.db", replace=True)


def test_audit_finds_a_volume_that_was_adopted_again_after_the_backup_that_has_it_as_forgotten(site):
    manager = site.start(a=10)
    manager.forget_volume(volume := manager.create_volume(1))
    admin.backup_ledger(site.config(), site.folder / "backup.db")
    assert manager.audit() == []
    manager.adopt_volume("a", volume.backend_name)
    restored = site.put_back(site.folder / "backup.db")
    assert [(each.code, each.backend_name) for each in restored.audit()] == [("unknown", volume.backend_name)]
