import os
import pwd
import stat
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from capacity import config, errors
from capacity.ledger import migrate, migrations, schema
from capacity.ledger.database import Database
from capacity.manager import admin
from tests.support.site import in_mid_call, sql


@pytest.fixture
def empty_ledger():
    """These tests make their own."""


def test_the_migrations_make_the_schema(any_site):
    assert admin.upgrade_ledger(config.load(any_site.write(a=1))) == (None, schema.VERSION)
    assert ScriptDirectory(migrations.__path__[0]).get_current_head() == schema.VERSION
    with closing(Database(any_site.config())) as db:
        assert db.read(lambda tx: compare_metadata(MigrationContext.configure(tx), schema.metadata)) == []


def test_a_first_migration_that_was_cut_short_is_finished(any_site):
    any_site.write(a=1)
    with closing(Database(any_site.config())) as db:
        migrate.upgrade(db, "0001")
    begun = sql(any_site.config(), "SELECT id FROM ledger")
    for statement in ("DELETE FROM alembic_version", "DROP TABLE tokens"):
        sql(any_site.config(), statement)
    assert sql(any_site.manager(), "SELECT id FROM ledger") == begun


def test_the_second_migration_can_be_run_again_and_loses_nothing(any_site):
    manager = any_site.start(a=10)
    volume = manager.attach_volume(manager.create_volume(1), "vm")
    for statement in ("UPDATE alembic_version SET version_num = '0001'", "DROP TABLE forgotten_pools"):
        sql(manager, statement)
    assert admin.upgrade_ledger(manager.config) == ("0001", schema.VERSION)
    assert any_site.manager().list_volumes() == [volume]


@pytest.mark.parametrize(("version", "advice"), [("9999", "upgrade capacity"), ("0000", "capacity db upgrade")])
def test_a_ledger_of_another_version_is_refused_and_left_alone(any_site, version, advice):
    manager = any_site.start(a=1)
    sql(manager, f"UPDATE alembic_version SET version_num = '{version}'")
    with pytest.raises(errors.ConfigError, match=advice):
        any_site.manager()
    with pytest.raises(errors.ConfigError):
        admin.upgrade_ledger(manager.config)
    assert sql(manager, "SELECT version_num FROM alembic_version") == [(version,)]


def test_sqlite_commits_are_durable(site):
    manager = site.start(a=1)
    assert (sql(manager, "PRAGMA journal_mode"), sql(manager, "PRAGMA synchronous")) == ([("wal",)], [(2,)])


def test_a_file_that_is_no_ledger_is_a_clear_error(site):
    (site.folder / "state").mkdir()
    (site.folder / "state" / "ledger.db").write_text("not a database" * 100)
    with pytest.raises(errors.LedgerUnavailable, match="not a database"):
        site.start(a=1)


def test_a_backup_of_a_live_ledger_opens_and_overwrites_nothing(site):
    manager, target = site.start(a=10), site.folder / "backup.db"
    volume = manager.create_volume(1)
    with in_mid_call(site.storage("a"), "create_volume", "before", lambda: manager.create_volume(2)):
        admin.backup_ledger(manager.config, target)
    with pytest.raises(errors.Conflict):
        admin.backup_ledger(manager.config, target)
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    site.url = sa.URL.create("sqlite", database=str(target))
    assert site.start(a=10).list_volumes(status="available") == [volume]


@pytest.mark.storage
def test_state_files_that_root_makes_are_private_to_the_folders_owner(site):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    state, owner = site.folder / "state", pwd.getpwnam("nobody").pw_uid
    state.mkdir()
    os.chown(state, owner, -1)
    site.start(a=site.files("a")).create_volume(1 / 1024)
    made = {path.name: (path.stat().st_uid, path.stat().st_mode & 0o77) for path in state.rglob("*")}
    assert {"ledger.db", "ledger.db-wal", "ledger.db-shm", "trace"} < made.keys()
    assert set(made.values()) == {(owner, 0)}


def test_checking_a_configuration_makes_nothing(site):
    assert admin.check_config(config.load(site.write(a=site.files("a")))) == []
    assert sorted(path.name for path in site.folder.rglob("*")) == ["a", "capacity.conf"]


def test_a_state_path_that_cannot_be_written_is_named(site):
    (site.folder / "state").touch()
    problems = admin.check_config(config.load(site.write(a=1)))
    assert ["state is not a folder" in problem for problem in problems] == [True, True]
    with pytest.raises(errors.LedgerUnavailable, match="state is not a folder"):
        site.manager()


@pytest.mark.servers
@pytest.mark.xdist_group("mariadb")
def test_tables_are_innodb_whatever_the_servers_default_and_others_are_refused_until_upgraded(site, mariadb):
    site.url = mariadb.new_database()
    mariadb.execute("SET GLOBAL default_storage_engine = Aria")
    try:
        manager = site.start(a=1)
    finally:
        mariadb.execute("SET GLOBAL default_storage_engine = InnoDB")
    engines = "SELECT DISTINCT engine FROM information_schema.tables WHERE table_schema = DATABASE()"
    assert sql(manager, engines) == [("InnoDB",)]
    sql(manager, "ALTER TABLE budgets ENGINE = Aria")
    with pytest.raises(errors.ConfigError, match=r"not InnoDB \(budgets\).*db upgrade"):
        site.manager()
    assert "not InnoDB" in admin.check_config(manager.config)[0]
    admin.upgrade_ledger(manager.config)
    assert (sql(manager, engines), site.manager().create_volume(1).status) == ([("InnoDB",)], "available")
