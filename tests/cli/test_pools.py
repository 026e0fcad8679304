import time

import mock

from tests.cli.shell import row, uncoloured
from tests.support.site import claimed


def test_list_draws_what_is_allocated_and_what_is_only_provisioned(shell):
    manager = shell.site.start(a={"size_gb": 120, "thin_provisioning": True})
    shell.site.storage("a").write(manager.create_volume(60).backend_name, 30)
    assert row(shell.text("pool refresh"), "a") == ["a", "up", "###===......", "50%", "30", "60", "120", "60"]
    assert "\u2588" * 3 + "\u2592" * 3 in shell.text("pool list", terminal=True)
    assert "###===" in shell.text("pool list", terminal=True, encoding="ascii")


def test_only_a_full_pool_looks_full_and_its_room_is_not_rounded_up(cli):
    cli.text("volume create --size 99.9 --pool a")
    cli.text("volume create --size 50 --pool b")
    shown = cli.text("pool list")
    assert row(shown, "a")[2:4] == ["###########.", "99%"]
    assert row(shown, "b")[2:4] == ["############", "100%"]
    cli.text("volume create --pool a --size", row(shown, "a")[-1])


def test_list_and_show_say_why_a_pool_is_down(shell):
    shell.site.write(a=100, gone={"volume_driver": "file", "path": "missing"})
    for line in ("pool list", "pool show gone"):
        assert "missing: No such file" in shell.text(line)
    assert [(each["name"], each["state"]) for each in shell.json("pool list")] == [("a", "up"), ("gone", "down")]


def test_show_has_figures_settings_and_resources(shell):
    shell.site.start(a={"size_gb": 100, "reserved_percentage": 20, "max_volumes": 5}).create_volume(10)
    shown = shell.text("pool show a")
    assert [row(shown, label)[1] for label in ("total", "limit", "claimed", "room", "reserved")] == [
        *("100", "80", "10", "70", "20%")
    ]
    assert row(shown, "count") == ["count", "1", "of", "5", "claimed"]


def test_a_disabled_pool_takes_nothing_until_it_is_enabled(cli):
    assert cli.json("pool disable a")["state"] == "disabled"
    assert cli.json("volume create --size 1")["pool"] == "b"
    assert cli.text("pool enable a") == "Enabled a.\n"
    assert cli.json("volume create --size 1")["pool"] == "a"


def test_rename_follows_a_section(cli):
    cli.text("volume create db --size 1")
    cli.site.write(c={"size_gb": 100, "storage_name": "a"}, b=50)
    assert [each["name"] for each in cli.json("pool rename a c")] == ["c"]
    assert cli.json("volume show db")["pool"] == "c"


def test_forget_needs_force_to_drop_volumes(cli):
    made = cli.json("volume create --size 1")
    cli.site.write(b=50)
    assert "--force" in cli.error("pool forget a", status=1)
    assert cli.json("pool forget --force a") == {"name": "a", "lost_volumes": [made["id"]]}


def test_move_goes_to_the_named_pool_or_the_best_other(cli):
    cli.text("volume create db --size 1")
    assert cli("volume move db").out.endswith(" to b.\n")
    assert "on b already" in cli.text("volume move db b")
    assert cli.json("volume move db a")["pool"] == "a"


def test_only_a_terminal_gets_a_progress_bar(cli):
    made = cli.json("volume create db --size 1")
    assert cli("volume move db").err == ""
    shown = cli("volume move db --json", terminal=True)
    assert f"move 1: {made['id']}" in uncoloured(shown.err)
    assert "\x1b" not in shown.out


def test_a_volume_whose_use_is_unknown_moves_only_if_assumed_idle(cli):
    made = cli.json("volume create db --size 1")
    cli.site.storage("a").set_in_use(made["backend_name"], None)
    assert "--assume-idle" in cli.error("volume move db", status=1)
    assert cli.json("volume move db --assume-idle")["pool"] == "b"


def test_a_rate_limit_paces_the_copy(cli):
    made = cli.json("volume create db --size 2M")
    cli.site.storage("a").write_data(made["backend_name"], b"x" * (2 << 20))
    with mock.patch.object(time, "sleep") as sleep:
        cli.text("volume move db --rate-limit 0.01")
    assert max(call.args[0] for call in sleep.call_args_list) > 50


def test_a_drain_fails_while_a_volume_stays_behind(cli):
    manager = cli.site.manager()
    free, held = (manager.create_volume(1, pools="a").id for _ in range(2))
    manager.attach_volume(held, "vm-7")
    result = cli("pool drain a")
    assert (result.status, row(result.out, free)[-1], row(result.out, "skipped")[0]) == (1, "moved", held)
    assert "attached to vm-7" in result.out
    manager.detach_volume(held, "vm-7")
    assert [(each["volume_id"], each["outcome"]) for each in cli.json("pool drain a")] == [(held, "moved")]


def test_a_drain_that_leaves_an_old_copy_fails_and_reconcile_finishes_it(cli):
    cli.text("volume create --size 1")
    cli.site.storage("a").fail("delete_volume", times=2)
    result = cli("pool drain a")
    assert result.status == 1
    assert result.err.startswith("warning: the old copy")
    assert "capacity reconcile" in result.err
    assert row(cli.text("reconcile", status=1), "failed")[1:5] == ["remove", "a", "move's", "source"]
    assert claimed(cli.site.manager()) == {"a": 1, "b": 1}
