import getpass

from tests.cli.shell import row
from tests.support.history import give_past

THIN = {"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 2}


def test_forecast_and_history_of_a_pool(cli):
    cli.text("volume create --size 40")
    assert cli.text("pool forecast").count("too little history") == 2
    give_past(cli.site.manager(), 20, lambda ago: 2 * ago, pools=["a"])
    expected = ["a", "30", "days", "30", "days", "provisioned", "2", "GB", "a", "day"]
    assert row(cli.text("pool forecast"), "a") == expected
    (found,) = cli.json("pool forecast a")
    assert (found["pool"], round(found["days_until_full"]), found["note"]) == ("a", 30, "by the last 20 days")
    assert [each["provisioned_gb"] for each in cli.json("pool history a")][:21] == list(range(0, 41, 2))
    assert cli.text("pool history a").splitlines()[-1].split()[-5:] == ["100", "40", "40", "40", "60"]
    assert "no pool 'c'" in cli.error("pool forecast c", status=1)


def test_history_of_a_volume_that_has_gone(cli):
    for line in ("create db --size 1", "extend db --size 2", "delete db"):
        cli.text(f"volume {line}")
    text = cli.text("volume history db")
    assert all(row(text, action)[4].startswith(f"{getpass.getuser()}@") for action in ("create", "extend", "delete"))
    assert [each["size_gb"] for each in cli.json("volume history db")] == [1, 2, 2]


def test_written_sizes_and_a_pool_that_is_nearly_written(shell):
    shell.site.write(a=THIN)
    name = shell.json("volume create db --size 150")["backend_name"]
    shell.site.storage("a").write(name, 20)
    assert row(shell.text("volume show db"), "written")[1:3] == ["20", "GB,"]
    shell.site.storage("a").write(name, 70)
    assert "90% of its physical space is taken" in shell.text("pool refresh")
    assert row(shell.text("volume list"), "db")[-2:] == ["90", "GB"]
    shell.site.storage("a").fail("list_volumes", times=None)
    shown = shell.json("volume show db")
    assert (shown["written_gb"], shown["why_there"]) == (90, "the only pool that could take it")


def test_the_default_quota(cli):
    assert row(cli.text("quota set --default --gb 5"), "gb") == ["gb", "5"]
    cli.text("quota set blue --gb 7")
    assert cli("volume create --size 6").status == 3
    assert (cli.json("quota show --default")["limit_gb"], cli.json("quota show blue")["limit_gb"]) == (5, 7)
    assert row(cli.text("quota reset blue"), "blue")[:4] == ["blue", "0", "5", "(default)"]
    for line in ("quota set --gb 1", "quota set blue --default --gb 1", "quota show blue --default"):
        assert "either TENANT or --default" in cli.error(line, status=2)


def test_a_type_that_no_pool_matches_is_saved_with_a_warning(cli):
    saved = cli("type create gold --spec teir=gold")
    assert saved.status == 0 and saved.err.startswith("warning: no pool matches the volume type gold")
    assert "no pool matches the volume type gold" in cli("volume create --size 1 --type gold").err
    assert cli("type set gold --unset teir").err == ""


def test_a_refused_extend_is_a_decision_that_replays(cli):
    cli.text("volume create db --size 40"), cli.text("quota set default --gb 50")
    assert [cli(f"volume extend db --size {size}").status for size in (60, 101)] == [3, 3]
    too_large, over_quota, _ = cli.json("trace list")
    assert [(each["operation"], each["outcome"]) for each in (too_large, over_quota)] == [
        ("extend", "refused"),
        ("extend", "quota"),
    ]
    assert "needs 61 GB, has room for 60" in cli.text("trace show", too_large["id"])
    assert "would have gone to" in cli.text("trace show", over_quota["id"])
    assert (cli.json("trace replay")["same"], cli.json("trace replay --with capacity.conf")["requests"]) == (3, 1)
