import itertools
import socket
import threading
from contextlib import closing

import mock
import pytest
import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultDialect

from capacity import errors, hooks
from capacity.hooks import Point
from capacity.ledger import changes, database
from capacity.ledger.changes import Cursor
from capacity.ledger.database import Database
from tests.support.site import at_once, claimed, eventually, in_mid_call, sql


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_database_is_a_clear_error_without_the_password(site, scheme, listening):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listening:
            mute.listen()
        site.url = f"{scheme}://me:hunter2@127.0.0.1:{mute.getsockname()[1]}/books\ntimeout = 0.2"
        with pytest.raises(errors.LedgerUnavailable, match=r"127\.0\.0\.1") as failure:
            site.start(a=10)
    assert "hunter2" not in str(failure.value)
    assert not site.storage("a").calls


@pytest.mark.parametrize("url", ["oracle://me:hunter2@127.0.0.1/x", "postgresql://me:hunter2", "me:hunter2"])
def test_a_bad_url_is_named_but_not_repeated(site, url):
    site.url = url
    with pytest.raises(errors.ConfigError, match="connection") as failure:
        site.start(a=10)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("committed", [True, False])
def test_a_connection_that_drops_at_any_commit_changes_no_result(any_site, committed):
    manager = any_site.start(a=10, b=10)
    manager.refresh()
    turns, dropped, commit = itertools.cycle([True, False]), [], DefaultDialect.do_commit

    def every_first_try_drops(dialect, connection):
        drops = threading.current_thread() is threading.main_thread() and next(turns)
        if committed or not drops:
            commit(dialect, connection)
        if drops:
            connection.rollback()
            dropped.append(connection)
            raise dialect.loaded_dbapi.OperationalError("the connection dropped")

    with mock.patch.object(DefaultDialect, "do_commit", every_first_try_drops):
        any_site.storage("a").fail("create_volume")
        volume = manager.extend_volume(manager.create_volume(5), 10)
        assert manager.move_volume(volume, "a").pool == "a"
        manager.delete_volume(manager.create_volume(10, claim=manager.claim(10)[0]))
        manager.release(manager.claim(10)[0])
        manager.forget_volume(volume)
        manager.adopt_all("a")
        manager.keep_copy(volume, "a", manager.get_volume(volume).backend_name)
    assert (claimed(manager), manager.get_quota("default").claimed_gb) == ({"a": 10, "b": 0}, 10)
    assert (manager.list_work(), manager.audit(), len(dropped) > 20) == ([], [], True)


def test_a_deadlock_is_tried_again(any_site):
    manager = any_site.start(a=10)
    manager.set_quota("blue", gb=1)
    both_hold_one, waited = threading.Barrier(2), set()

    def crosswise(tx, first, second):
        for resource in (first, second):
            tx.execute(sa.text("UPDATE budgets SET claimed = claimed + 1 WHERE id = :id"), {"id": resource})
            # SQLite has one writer at a time, and so no deadlock.
            if resource == first and any_site.url and first not in waited:
                waited.add(first)
                both_hold_one.wait(60)

    with closing(Database(manager.config)) as one, closing(Database(manager.config)) as other:
        at_once(lambda: one.write(crosswise, 1, 2), lambda: other.write(crosswise, 2, 1))
    assert sql(manager, "SELECT claimed FROM budgets ORDER BY id") == [(2,), (2,), (0,)]


def test_a_lock_that_is_never_let_go_ends_in_an_error_and_touches_no_backend(any_site):
    any_site.url = f"{any_site.url or 'sqlite:///ledger.db'}\ntimeout = 0.2"
    manager = any_site.start(a=10)
    manager.release(manager.claim(1)[0])
    with closing(Database(manager.config)) as holder, holder.engine.connect() as tx:
        tx.exec_driver_sql("UPDATE budgets SET claimed = claimed")
        with pytest.raises(errors.LedgerUnavailable):
            manager.create_volume(1)
    assert any_site.storage("a").calls["create_volume"] == 0


def test_a_change_that_commits_after_a_later_one_is_still_read(site):
    manager = site.start(a=10)
    db = Database(manager.config)
    cursor, _ = db.read(Cursor().advance)
    sql(manager, "INSERT INTO changes VALUES (3, 30, 1)")
    cursor, unread = db.read(cursor.advance)
    assert unread == {30: True}
    sql(manager, "INSERT INTO changes VALUES (2, 20, 0)")
    cursor, unread = db.read(cursor.advance)
    assert (unread, cursor.floor) == ({20: False}, 3)


def test_the_changes_are_bounded_and_a_reader_left_behind_rereads_all(site):
    manager = site.start(a=10)
    db = Database(manager.config)
    cursor, _ = db.read(Cursor().advance)
    for _ in range(20):
        db.write(changes.record, range(200))
    assert len(sql(manager, "SELECT id FROM changes")) <= 2500
    assert db.read(cursor.advance)[1] is None


def test_an_outage_of_hours_with_a_long_timeout_is_waited_out(site):
    site.url = "sqlite:///ledger.db\ntimeout = 3600"
    tries = itertools.count()

    def away_for_long(_):
        if next(tries) < 3000:
            raise sa.exc.OperationalError("SELECT", None, OSError("connection refused"))
        return "back"

    with closing(Database(site.start(a=1).config)) as db, mock.patch.object(database.time, "sleep") as sleep:
        assert db.read(away_for_long) == "back"
    assert max(call.args[0] for call in sleep.call_args_list) <= 0.5


def test_leases_are_renewed_again_after_any_error(site):
    manager, faults = site.start({"claim_lease": 0.3}, a=10), [OverflowError(), KeyError()]

    def observe(point, _):
        if point is Point.RENEWING_LEASES and faults:
            raise faults.pop()

    with (
        hooks.observing(observe),
        in_mid_call(site.storage("a"), "create_volume", "before", lambda: manager.create_volume(1)),
    ):
        eventually(lambda: not faults)
        before = sql(manager, "SELECT lease_until_us FROM claims")
        eventually(lambda: sql(manager, "SELECT lease_until_us FROM claims") > before)


@pytest.mark.parametrize(
    ("statement", "tries"),
    [
        ("INSERT INTO volume_types (id, name, extra_specs) VALUES ('x', NULL, 'hunter2')", 1),
        ("UPDATE volumes SET no_such_column = 1", 1),
        ("DELETE FROM no_such_table", 1),
        ("INSERT INTO ledger SELECT * FROM ledger", 10),
    ],
)
def test_a_statement_that_is_wrong_is_no_outage_and_is_not_waited_out(any_site, statement, tries):
    run = mock.Mock(side_effect=lambda tx: tx.exec_driver_sql(statement))
    with closing(Database(any_site.start(a=1).config)) as db, mock.patch.object(database.time, "sleep"):
        with pytest.raises(errors.LedgerError, match="rejected a statement") as failure:
            db.write(run)
    assert (failure.value.code, run.call_count, "hunter2" in str(failure.value)) == ("ledger_error", tries, False)
