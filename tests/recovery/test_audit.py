import mock
import pytest

from capacity.ledger.schema import metadata
from capacity.pools import inventory
from tests.support.site import in_mid_call, sql


def test_each_disagreement_is_listed_with_advice_and_nothing_is_changed(any_site):
    manager, a = any_site.start(a=100), any_site.storage("a")
    lost, shrunk, fine = (manager.create_volume(10) for _ in range(3))
    tags = {volume.backend_name: volume.tags for volume in a.volumes()}
    a.remove(lost.backend_name)
    a.remove(shrunk.backend_name)
    a.put(shrunk.backend_name, 5, tags=tags[shrunk.backend_name])
    a.put("stray", 1, tags=tags[fine.backend_name])
    a.put("theirs", 1)
    a.put("another-ledgers", 1, tags={"ledger_id": "other"})
    any_site.close()

    def everything():
        return [sql(manager, f"SELECT * FROM {table}") for table in metadata.tables]

    before = everything()
    findings = any_site.manager().audit()
    assert {(f.code, f.severity, f.backend_name) for f in findings} == {
        ("missing", "error", lost.backend_name),
        ("wrong_size", "error", shrunk.backend_name),
        ("unknown", "warning", "stray"),
    }
    assert all(finding.advice for finding in findings)
    assert everything() == before
    assert len(a.volumes()) == 5


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        ("UPDATE budgets SET claimed = 1 WHERE resource = 'space'", "wrong_total"),
        ("UPDATE budgets SET claimed = 0 WHERE resource = 'tenant_count'", "wrong_total"),
        ("UPDATE volumes SET size_bytes = 1", "wrong_claim"),
    ],
)
def test_a_ledger_that_disagrees_with_itself_is_found(any_site, damage, code):
    manager = any_site.start(a=100)
    manager.create_volume(10)
    sql(manager, damage)
    assert [finding.code for finding in manager.audit()] == [code]


@pytest.mark.parametrize("when", ["before", "after"])
def test_work_done_while_a_backend_lists_is_no_disagreement(site, when):
    manager = site.start(a=100)
    deleted, grown = manager.create_volume(1), manager.create_volume(1)
    with in_mid_call(site.storage("a"), "list_volumes", when, site.manager().audit) as findings:
        manager.delete_volume(deleted)
        manager.extend_volume(grown, 2)
        manager.create_volume(1)
    assert findings.result() == []


def test_a_listing_that_hangs_is_a_finding(site):
    manager = site.start(a={"size_gb": 100, "report_timeout": 2})
    manager.create_volume(1)
    with site.storage("a").pause("list_volumes"), mock.patch.object(inventory, "LISTING_TIMEOUTS", 0.1):
        assert [finding.code for finding in manager.audit()] == ["unreachable"]
