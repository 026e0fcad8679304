import math
import subprocess
import sys

import pytest

from capacity import errors
from tests.support import drivers
from tests.support.site import sql


@pytest.mark.parametrize("size", [0, -1, math.nan, math.inf, 1e30, 10**400, "10", None, True])
def test_a_size_that_is_none_is_refused_everywhere(site, size):
    manager = site.start(a=10)
    volume = manager.create_volume(1)
    for call in (manager.create_volume, manager.claim, manager.explain, lambda s: manager.extend_volume(volume, s)):
        with pytest.raises(errors.InvalidRequest):
            call(size)
    assert len(sql(manager, "SELECT id FROM claims")) == 1


@pytest.mark.parametrize(
    "words",
    [
        {"name": "a\0b"}, {"name": "\udc80"}, {"name": "x" * 256}, {"name": 7}, {"tenant": ""}, {"tenant": "blue "},
        {"metadata": {"k": 1}}, {"metadata": ["k"]}, {"metadata": {str(n): "" for n in range(129)}},
        {"volume_id": "7"}, {"pools": []}, {"pools": [3]}, {"tennant": "blue"},
    ],
    ids=lambda words: next(iter(words)),
)  # fmt: skip
def test_bad_words_are_refused_before_anything_is_stored(site, words):
    manager = site.start(a=10)
    with pytest.raises(errors.InvalidRequest):
        manager.create_volume(1, **words)
    assert manager.list_volumes() == []


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ({"pools": ["fast", "fsat"]}, "did you mean fast"),
        ({"volume_type": "gold"}, "no volume type 'gold'"),
        ({"same_pool_as": "db"}, "no volume 'db'"),
    ],
)
def test_an_unknown_name_is_not_taken_for_a_lack_of_room(site, words, text):
    with pytest.raises(errors.NotFound, match=text):
        site.start(fast=10).create_volume(1, **words)


def test_text_comes_back_as_it_was_given(any_site):
    manager, text = any_site.start(a=10), "'; DROP--%_ \\ é😀\n"
    volume = manager.create_volume(1, text, description=text, metadata={text: text}, tenant="équipe 😀")
    manager.create_volume(1, text.lower())
    assert manager.get_volume(text) == volume
    assert (volume.name, volume.description, volume.metadata) == (text, text, {text: text})
    assert all(value.isascii() and " " not in value for value in any_site.storage("a").volumes()[0].tags.values())


def test_a_tenant_sees_only_its_own(any_site):
    manager = any_site.start(a=10, b=10)
    volume, (held,) = manager.create_volume(1, "db", tenant="blue"), manager.claim(1, tenant="blue")
    calls = [
        *(lambda t, call=call: call(volume.id, tenant=t) for call in (
            manager.get_volume, manager.delete_volume, manager.forget_volume, manager.connection_info,
            manager.move_volume, manager.update_volume,
        )),
        lambda t: manager.get_volume("db", tenant=t),
        lambda t: manager.extend_volume(volume, 2, tenant=t),
        lambda t: manager.attach_volume(volume, "vm", tenant=t),
        lambda t: manager.detach_volume(volume, "vm", tenant=t),
        lambda t: manager.create_volume(1, same_pool_as=volume, tenant=t),
        lambda t: manager.create_volume(1, claim=held, tenant=t),
        lambda t: manager.renew(held, tenant=t),
        lambda t: manager.release(held, tenant=t),
    ]  # fmt: skip
    for call in calls:
        with pytest.raises(errors.NotFound):
            call("Blue")
    assert (manager.list_volumes(tenant="Blue"), manager.list_volumes(tenant="blue")) == ([], [volume])


def test_an_ambiguous_name_is_a_conflict(site):
    manager = site.start(a=10)
    mine = manager.create_volume(1, "db", tenant="blue")
    manager.create_volume(1, "db")
    with pytest.raises(errors.Conflict, match=mine.id):
        manager.delete_volume("db")
    assert manager.get_volume("db", tenant="blue") == mine


def test_lists_are_filtered_and_paged(any_site):
    manager = any_site.start(a=10, b=10)
    made = [manager.create_volume(1, pools=["ab"[n % 2]], metadata={"n": str(n % 3)}) for n in range(6)]
    assert manager.list_volumes(pool="b") == made[1::2]
    assert manager.list_volumes(metadata={"n": "0"}, marker=made[0].id, limit=1) == [made[3]]
    assert manager.list_volumes(limit=2, marker=made[2].id) == made[3:5]
    assert manager.list_volumes(status="in-use") == []
    with pytest.raises(errors.NotFound):
        manager.list_volumes(pool="c")


def test_metadata_is_merged(site):
    manager = site.start(a=10)
    volume = manager.create_volume(1, "db", metadata={"a": "1", "b": "2"})
    updated = manager.update_volume(volume, name="pg", metadata={"a": None, "c": "3"})
    assert (updated.name, updated.metadata) == ("pg", {"b": "2", "c": "3"})


def test_types_are_checked_when_saved_and_kept_while_used(any_site):
    manager = any_site.start(a={"size_gb": 10, "extra_capabilities": '{"tier": "gold"}'}, b=100)
    for specs in ({"resources:iop": "1"}, {"resources:iops": "many"}, {"provisioning:type": "fat"}):
        with pytest.raises(errors.InvalidRequest):
            manager.create_type("gold", specs)
    manager.create_type("gold", {"x:y": "z"})
    with pytest.raises(errors.Conflict):
        manager.create_type("gold")
    assert manager.update_type("gold", {"x:y": None, "tier": "gold"}).extra_specs == {"tier": "gold"}
    volume = manager.create_volume(1, volume_type="gold")
    assert (volume.pool, volume.volume_type) == ("a", "gold")
    with pytest.raises(errors.Conflict):
        manager.delete_type("gold")
    manager.delete_volume(volume)
    manager.delete_type("gold")
    assert manager.list_types() == []


def test_a_driver_author_loads_no_ledger():
    script = "import sys; from capacity import BaseDriver, CapacityInfo, errors; print('sqlalchemy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_drivers_own_names_and_locations_are_taken_as_they_are(site):
    manager = site.start(x=drivers.section(drivers.Homely))
    volume = manager.create_volume(1, pools=["x#a[1]"])
    assert (volume.pool, volume.location) == ("x#a[1]", {"lun": 7})
    (finding,) = manager.audit()
    assert "must give BackendVolume records" in finding.message
    manager.delete_volume(volume)


def test_a_move_goes_to_the_pool_named_and_not_to_its_namesake_on_another_host(site):
    site.start(b={"size_gb": 100, "backend_host": "h2", "storage_name": "other"}).refresh()
    manager = site.start(a=10, b=10)
    manager._parts.cache.set_faults({"h2@b": None})
    assert manager.move_volume(manager.create_volume(1, pools=["a"]), "b").pool == "b"


def test_a_stale_record_never_stands_for_a_volume_named_after_its_id(site):
    manager = site.start(a=10)
    old = manager.create_volume(1)
    manager.delete_volume(old)
    new = manager.create_volume(1, name=old.id)
    with pytest.raises(errors.NotFound):
        manager.delete_volume(old)
    assert set(manager.list_volumes()) == {new}
