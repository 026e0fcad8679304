from contextlib import ExitStack
from functools import partial

import mock
import pytest

from capacity.backends import shares
from capacity.manager import jobs
from tests.api.conftest import served
from tests.support.site import claimed, eventually, in_mid_call

pytestmark = pytest.mark.servers

SLOW = "[rebalance]\nrate_limit_mb = 0.5"


def with_data(site, manager, size_mb=8):
    volume = manager.create_volume(1, tenant="alice", pools="fast")
    site.storage("fast").write_data(volume.backend_name, b"x" * (size_mb << 20))
    return volume


def test_migrate_answers_once_the_copy_has_begun_and_the_data_arrives(site, serve):
    api = serve(None, "[rebalance]\nrate_limit_mb = 4")
    volume = with_data(site, api.manager, 1)
    with site.storage("fast").pause("delete_volume") as gate:
        assert api.admin.act(volume.id, "os-migrate_volume", host="bulk", lock_volume=True).status == 202
        gate.wait_reached()
    eventually(lambda: claimed(api.manager) == {"bulk": 1, "fast": 0})
    assert site.storage("bulk").read_data(api.manager.get_volume(volume).backend_name, 4) == b"xxxx"


def test_migrate_is_refused_in_the_same_request(site, api):
    large = api.manager.create_volume(15, pools="bulk")
    reply = api.admin.act(large.id, "os-migrate_volume", host="fast")
    assert reply.status == 413 and "fast: needs 15 GB, has room for 10" in reply.fault["message"]
    assert api.admin.act(large.id, "os-migrate_volume", host="fats").status == 404
    assert api.admin.act(large.id, "os-migrate_volume", host="bulk").status == 202
    small = api.manager.create_volume(1, pools="bulk")
    site.storage("bulk").set_in_use(small.backend_name, None)
    # More often than there are threads, so a refusal that kept its thread would show.
    for _ in range(jobs.MAX_MOVES + 1):
        assert api.admin.act(small.id, "os-migrate_volume", host="fast").status == 409
    assert api.admin.act(small.id, "os-migrate_volume", assume_idle=True).status == 202
    eventually(lambda: api.manager.get_volume(small).pool == "fast")


def test_moves_are_bounded_and_stopping_undoes_those_that_are_too_slow(site, caplog):
    with mock.patch.object(jobs, "GRACE_S", 0), served(site, None, SLOW) as api:
        volumes = [with_data(site, api.manager) for _ in range(jobs.MAX_MOVES + 1)]
        statuses = [api.admin.act(each.id, "os-migrate_volume", host="bulk").status for each in volumes]
        assert statuses == [202] * jobs.MAX_MOVES + [429]
        path = f"/v3/volumes/{volumes[0].id}"
        assert api.alice.get(path).json["volume"]["status"] == "maintenance"
        assert api.admin.get(path).json["volume"]["migration_status"] == "migrating"
        assert api.alice.delete(path).status == 409
    assert {(each.pool, each.status) for each in api.manager.list_volumes()} == {("fast", "available")}
    assert (api.manager.list_work(), api.manager.audit(), site.storage("bulk").volumes()) == ([], [], [])
    assert caplog.text.count("because the service is stopping") == jobs.MAX_MOVES


@pytest.mark.parametrize(("threads", "stuck"), [(4, 2), (16, 3)])
def test_moves_that_wait_for_a_hung_backend_leave_threads_and_a_move_to_the_others(site, serve, threads, stuck):
    api = serve(None, f"[api]\nthreads = {threads}", fast=10, bulk=20, c=5, d=5)
    *held, refused = (with_data(site, api.manager, 1) for _ in range(stuck + 1))
    other = api.manager.create_volume(1, pools="c")

    def migrate(volume, to="bulk"):
        return api.admin.act(volume.id, "os-migrate_volume", host=to)

    with mock.patch.object(shares, "STALLED_S", 0), ExitStack() as hung:
        waiting = [
            hung.enter_context(in_mid_call(site.storage("fast"), "is_in_use", "before", partial(migrate, volume)))
            for volume in held
        ]
        # More often than there can be moves, so a refusal that kept its place would turn into a 429.
        for _ in range(jobs.MAX_MOVES + 1):
            reply = migrate(refused)
            assert (reply.status, reply.fault["reason"], reply.headers["Retry-After"]) == (503, "backend_busy", "5")
        assert migrate(other, "d").status == 202
    assert [each.result().status for each in waiting] == [202] * stuck
    eventually(lambda: claimed(api.manager) == {"bulk": stuck, "fast": 1, "c": 0, "d": 1})
