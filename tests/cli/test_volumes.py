import uuid
from datetime import datetime

import pytest

from tests.cli.shell import row

ID = "0b0e4c5e-6f0c-4b7e-9d55-0d3c1f1f8a21"


def test_create_prints_the_record_under_its_python_names(cli):
    made = cli.json("volume create db --size 512M --tenant blue --description main --metadata k=v=w --id", ID)
    assert made | {"id": ID, "name": "db", "size_gb": 0.5, "size_bytes": 512 << 20, "pool": "a"} == made
    assert made | {"tenant": "blue", "description": "main", "metadata": {"k": "v=w"}, "status": "available"} == made
    assert datetime.fromisoformat(made["created_at"]) == cli.site.manager().get_volume(ID).created_at
    no_rules = {"same_pool_as": [], "different_pool_from": []}
    more = {"holders": [], "affinity": no_rules, "why_there": "best by the policy spread, ahead of b"}
    assert cli.json("volume show db") == made | more


def test_create_with_the_same_id_makes_one_volume(cli):
    for _ in range(2):
        assert cli.text("volume create --size 1 --id", ID) == f"Created {ID}: 1 GB on a.\n"
    assert len(cli.json("volume list")) == 1


@pytest.mark.parametrize(
    "words",
    ["--pool b", "--type gold", "--availability-zone east", "--same-pool-as on-b", "--different-pool-from on-a"],
)
def test_each_placement_option_steers_the_volume(shell, words):
    b = {"size_gb": 50, "extra_capabilities": '{"tier": "gold"}', "backend_availability_zone": "east"}
    manager = shell.site.start(a=100, b=b)
    manager.create_type("gold", {"tier": "gold"})
    for pool in "ab":
        manager.create_volume(1, f"on-{pool}", pools=pool)
    assert shell.json(f"explain --size 1 {words}")["pool"] == "b"
    assert shell.json(f"volume create --size 1 {words}")["pool"] == "b"


def test_host_keeps_a_volume_off_other_hosts_pools(shell):
    shell.site.write(a={"size_gb": 100, "backend_host": "one"}, b={"size_gb": 50, "backend_host": "two"})
    assert shell.json("volume create --size 1 --host two")["pool"] == "two@b"


def test_create_can_use_a_claim(cli):
    [claim] = cli.site.manager().claim(50, pools="b")
    assert cli.json("volume create --size 50 --claim", claim.id)["pool"] == "b"


def test_a_refusal_has_a_headline_and_a_line_for_each_pool(cli):
    result = cli("volume create --size 200 --json")
    assert (result.status, result.out) == (3, "")
    assert result.err.splitlines() == [
        "error: no pool can take 200 GB",
        "  a: needs 200 GB, has room for 100 (100 total, 0 claimed)",
        "  b: needs 200 GB, has room for 50 (50 total, 0 claimed)",
    ]


def test_a_refusal_by_many_pools_is_bounded(shell):
    shell.site.write(a={"size_gb": 1, "pool_count": 50})
    lines = shell("volume create --size 2").err.splitlines()
    assert len(lines) == 22
    assert "and 30 more pools" in lines[-1]
    assert "and 30 more" in shell.text("explain --size 2", status=3)
    assert len(shell.json("explain --size 2", status=3)["verdicts"]) == 50


@pytest.mark.parametrize("error", ["error", "invalid"])
def test_a_create_that_the_backend_fails_says_what_is_left(cli, error):
    cli.text("pool list")
    cli.site.storage("a").fail("create_volume", error=error)
    result = cli("volume create --size 1 --pool a --id", ID)
    assert result.status == 1
    assert f"capacity volume delete {ID}" in result.err
    assert row(cli.text("volume list"), ID) == [ID, "-", "1", "GB", "error", "-"]
    assert row(cli.text("volume show", ID), "causes")[1] == "a:"
    assert cli.text("volume delete", ID) == f"Deleted {ID}.\n"


def test_list_filters_and_pages(cli):
    manager = cli.site.manager()
    first = manager.create_volume(1, "x", pools="a", metadata={"k": "v"}).id
    second = manager.create_volume(1, "y", pools="b", tenant="blue").id
    manager.attach_volume(second, "vm")
    for words in ("--pool a", "--name x", "--metadata k=v", "--limit 1"):
        assert [each["id"] for each in cli.json(f"volume list {words}")] == [first]
    for words in ("--tenant blue", "--status in-use", f"--marker {first}"):
        assert [each["id"] for each in cli.json(f"volume list {words}")] == [second]
    assert row(cli.text("volume list"), "y") == [second, "y", "1", "GB", "in-use", "b", "blue", "-"]


def test_set_changes_only_what_is_given(cli):
    cli.text("volume create db --size 1 --description old --metadata a=1 --metadata b=2")
    changed = cli.json("volume set db --name pg --metadata c=3 --unset a")
    assert (changed["name"], changed["description"], changed["metadata"]) == ("pg", "old", {"b": "2", "c": "3"})
    assert cli.json("volume set pg --name ''")["name"] is None


def test_extend_grows_or_is_refused_with_the_reason(cli):
    cli.text("volume create db --size 1")
    assert cli.json("volume extend db --size 2")["size_gb"] == 2
    refused = cli("volume extend db --size 1T")
    assert refused.status == 3
    assert refused.err.splitlines()[0].endswith("can't grow to 1024 GB")
    assert refused.err.splitlines()[1].startswith("  a: ")
    assert "can't shrink" in cli.error("volume extend db --size 1", status=2)


def test_an_attached_volume_is_not_deleted(cli):
    cli.text("volume create db --size 1")
    assert cli.json("volume attach db vm-7")["attachments"] == ["vm-7"]
    assert "vm-7" in cli.error("volume delete db", status=1)
    assert "attached to nothing" in cli.text("volume detach db vm-7")
    assert cli.json("volume delete db")["name"] == "db"
    assert cli.site.storage("a").volumes() == []


def test_a_name_that_two_tenants_use_needs_the_tenant(cli):
    for tenant in ("blue", "red"):
        cli.text("volume create db --size 1 --tenant", tenant)
    assert "several volumes" in cli.error("volume delete db", status=1)
    cli.text("volume delete db --tenant red")
    assert [each["tenant"] for each in cli.json("volume list")] == ["blue"]


def test_show_adds_how_to_connect(shell):
    shell.site.write(a=shell.site.files("a", total_capacity_gb=1))
    path = shell.json("volume create db --size 1M")["location"]
    assert shell.json("volume show db --connection-info")["connection_info"]["path"] == path
    assert f"path={path}" in shell.text("volume show db --connection-info")


def test_a_forgotten_volume_can_be_adopted_again(cli):
    made = cli.json("volume create db --size 1")
    assert made["backend_name"] in cli.text("volume forget db")
    assert cli.json("volume list") == []
    again = cli.json("volume adopt a --name back --metadata k=v", made["backend_name"])
    assert (again["id"], again["name"], again["metadata"]) == (made["id"], "back", {"k": "v"})


def test_adopt_all_fails_if_one_is_left_out(cli):
    cli.text("pool list")
    for name in ("one", "two"):
        cli.site.storage("a").put(name, 1)
    cli.site.storage("a").fail("adopt_volume")
    shown = cli.text("volume adopt a --all", status=1)
    assert (row(shown, "one")[1], row(shown, "two")[1]) == ("failed", "adopted")
    [rest] = cli.json("volume adopt a --all --tenant blue")
    assert (rest["backend_name"], rest["volume"]["size_gb"], rest["volume"]["tenant"]) == ("one", 1, "blue")


@pytest.mark.parametrize("line", ["volume show nope", f"volume delete {uuid.UUID(int=1)}", "pool show nope"])
def test_what_is_unknown_is_one_line(cli, line):
    assert "there is no" in cli.error(line, status=1)
