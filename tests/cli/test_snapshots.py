from tests.cli.shell import row


def test_snapshots_clones_and_reverts(cli):
    volume = cli.json("volume create db --size 30 --pool a")
    snapshot = cli.json("snapshot create db before --metadata why=upgrade")
    assert row(cli.text("snapshot list db"), "before")[:7] == [
        snapshot["id"],
        "before",
        "30",
        "GB",
        "available",
        "a",
        volume["id"],
    ]
    assert volume["id"] in cli.text("snapshot set before --name first --unset why") and "upgrade" not in cli.text(
        "snapshot show first"
    )
    assert "would go to a" in cli.text("explain --snapshot first")
    assert cli.json("volume create copy --snapshot first")["snapshot_id"] == snapshot["id"]
    assert cli.json("volume create --source db --size 40")["pool"] == "b"
    assert "needs 30 GB, has room for 10" in cli("snapshot create db").err
    assert "needs 30 GB, has room for 10" in cli.text("explain --snapshot-of db", status=3)
    assert [each["operation"] for each in cli.json("trace list")] == [
        "snapshot",
        "clone",
        "clone",
        "snapshot",
        "create",
    ]
    assert "has room for 10" in cli.text("trace show", cli.json("trace list")[0]["id"])
    assert "Reverted db" in cli.text("volume revert db first")
    assert "cascade" in cli.error("volume delete db", status=1)
    assert "Deleted snapshot first" in cli.text("snapshot delete first")
    assert "--size" in cli.error("volume create", status=2)


def test_protection_types_and_the_trash(shell):
    shell.site.write({"delete_retention": 60}, a=100)
    shell.text("type create gold")
    shell.text("volume create db --size 1")
    shell.text("snapshot create db")
    changed = shell.json("volume set db --protect --type gold")
    assert (changed["protected"], changed["volume_type"]) == (True, "gold")
    assert "protected" in shell.error("volume delete db --cascade", status=1)
    shell.text("volume set db --unprotect")
    assert "volume undelete" in shell.text("volume delete db --cascade")
    assert "trashed" in row(shell.text("volume list --status trashed"), "db")
    assert "Undeleted db" in shell.text("volume undelete db")
    assert shell.json("quota set default --snapshots 3")["claimed_snapshots"] == 1
    shell.text("volume delete db --cascade")
    assert "Purged db" in shell.text("volume purge db")
    assert shell.json("pool list")[0]["claimed_gb"] == 0


def test_the_trash_shows_in_a_refusal_and_keeps_a_drain_from_succeeding(shell):
    shell.site.write({"delete_retention": 60}, a=100)
    shell.text("volume create db --size 60")
    assert "either" in shell.error("volume set db --protect --unprotect", status=2)
    assert shell.json("volume delete db")["trashed"] is True
    assert "purge the trash" in shell("volume create --size 60").err
    assert "in the trash" in shell.text("pool drain a", status=1)


def test_a_failed_snapshot_names_the_command_that_removes_it(cli):
    cli.text("volume create db --size 1 --pool a")
    cli.site.storage("a").fail("snapshot_volume")
    assert "Deleted snapshot" in cli.text(cli("snapshot create db").err.split("`")[-2].removeprefix("capacity "))
