"""Types, quotas, `explain` and the trace."""

import shutil

from tests.cli.shell import row


def test_types_are_created_changed_and_deleted(cli):
    cli.text("type create fast --spec tier=gold --spec provisioning:type=thick --description quick")
    changed = cli.json("type set fast --spec 'rpm=>= 10000' --unset tier")
    assert changed["extra_specs"] == {"provisioning:type": "thick", "rpm": ">= 10000"}
    assert "rpm=>= 10000" in cli.text("type list")
    assert cli.json("type delete fast") == changed
    assert cli.json("type list") == []


def test_a_quota_refuses_until_it_is_lifted(cli):
    assert cli.json("quota set blue --gb 1T --volumes 0")["limit_gb"] == 1024
    assert "over quota" in cli.error("volume create --size 1 --tenant blue", status=3)
    assert cli.text("explain --size 1 --tenant blue", status=3).startswith("The quota refuses 1 GB")
    cli.text("quota set blue --volumes none")
    cli.text("volume create --size 1 --tenant blue")
    assert row(cli.text("quota show"), "blue") == ["blue", "1", "1024", "1", "none", "0", "none"]
    assert cli.json("quota show") == [cli.json("quota show blue")]


def test_explain_tells_full_from_unsuitable_and_down(shell):
    shell.site.write(a=10, b={"size_gb": 100, "filter_function": "volume.size < 5"}, c=100)
    shell.text("pool disable c")
    headline, full, unsuitable, down, advice = shell.text("explain --size 20", status=3).split("\n\n")
    assert headline == "No pool can take 20 GB under the policy spread."
    assert [(each.split()[0], each.splitlines()[1].split()[0]) for each in (full, unsuitable, down)] == [
        *(("Full:", "a"), ("Unsuitable:", "b"), ("Down", "c"))
    ]
    assert "ask for 10 GB" in advice
    assert "enable c" in advice
    assert shell.text("explain --size 1").startswith("1 GB would go to b")
    assert shell.json("volume list") == []


def _decide(cli):
    """The two volumes' ids. A refusal follows them."""
    made = [cli.json(f"volume create {words} --size 10")["id"] for words in ("db", "web --tenant blue")]
    cli("volume create --size 500")
    return made


def test_trace_list_filters_and_pages(cli):
    db, web = _decide(cli)

    def found(words):
        return [each["volume_id"] for each in cli.json(f"trace list {words}") if each["outcome"] == "placed"]

    assert found("--since 1h") == [web, db]
    assert found("--until 1h") == found("--since 2999-01-01") == found("--outcome refused") == []
    assert found("--volume db") == found(f"--volume {db.upper()}") == [db]
    assert found("--tenant blue") == [web]
    assert found(cli("trace list --outcome placed --limit 1").err.partition(" add ")[2]) == [db]
    cli.text("volume delete db")
    assert found(f"--volume {db}") == [db]
    assert "only by id" in cli.error("trace list --volume db", status=1)


def test_trace_show_gives_the_request_and_the_verdicts_of_that_time(cli):
    cli("volume create --size 500 --pool a")
    [refused] = cli.json("trace list --outcome refused")
    cli.site.storage("a").resize(1000)
    shown = cli.text("trace show", refused["id"])
    for words in ("create 500 GB", "pools=a", "needs 500 GB, has room for 100", "Unsuitable", "ask for 100 GB"):
        assert words in shown
    assert cli.json("trace show", refused["id"])["rules"]["name"] == "spread"


def test_several_hosts_traces_are_read_without_ledger_or_configuration(cli):
    folder = cli.site.folder
    for host in ("one", "two"):
        cli.text("volume create --size 1")
        shutil.move(folder / "state/trace", folder / host)
    shutil.rmtree(folder / "state")
    assert cli.json("trace list") == []
    cli.site.path.unlink()
    listed = cli.json("trace list one two")
    assert [cli.json("trace show", each["id"], "one", "two")["outcome"] for each in listed] == ["placed"] * 2
    assert cli.text("trace replay one two") == "2 decisions: 2 the same, 0 different.\n"
    assert not (folder / "state").exists()


def test_replay_exits_with_4_if_a_decision_differs(cli):
    cli.text("volume create --size 1")
    [file] = (cli.site.folder / "state/trace").glob("*.jsonl")
    file.write_text(file.read_text().replace('["CapacityWeigher",1.0]', '["CapacityWeigher",-1.0]') + "torn\n")
    shown = cli.text("trace replay", status=4)
    assert "it chose a, and now chooses b" in shown
    assert "1 damaged line" in shown


def test_replay_with_another_configuration_compares_the_two(cli):
    _decide(cli)
    other = cli.site.write({"default_policy": "pack"}, file="other.conf", a=100, b=50)
    assert cli.json("trace replay --with", other)["changed"] == 2
    shown = cli.text("trace replay --with other.conf")
    assert row(shown, "b") == ["b", "............", "0%", "0", "#####.......", "40%", "20"]
