import pytest

SIZES = ["0", "-1", "nan", "inf", "1e3", "1,5", "''", "10X", "2P"]
LONG = "x" * 2000

CASES = [
    *((f"volume create --size {size}", "--size") for size in SIZES),
    ("volume create", "--size"),
    ("volume create --sise 1", "--size"),
    ("volume create a b --size 1", "extra argument"),
    (f"volume create {LONG} --size 1", "255"),
    ("volume create \udcff --size 1", "Unicode"),
    (f"volume create --size 1 --description {LONG}", "1024"),
    ("volume create --size 1 --id 7", "UUID"),
    ("volume create --size 1 --tenant ''", "tenant"),
    ("volume create --size 1 --type ''", "--type"),
    ("volume create --size 1 --metadata k", "KEY=VALUE"),
    ("volume create --size 1 --metadata k=1 --metadata k=2", "twice"),
    (f"volume create --size 1 --metadata k={LONG}", "1024"),
    ("volume lst", "list"),
    ("volume list --status gone", "available"),
    ("volume list --limit 0", "--limit"),
    ("volume set db", "Nothing to change"),
    ("volume set db --metadata k=1 --unset k", "twice"),
    ("volume extend db --size 0", "--size"),
    ("volume move db --rate-limit 0", "rate"),
    ("volume adopt a", "--all"),
    ("volume adopt a x --all", "--all"),
    ("volume adopt a --all --name x", "--name"),
    ("volume attach db ''", "HOLDER"),
    ("pool drain a --rate-limit nan", "rate"),
    ("type create 'gold '", "space"),
    ("type create gold --spec provisioning:type=fat", "fat"),
    ("type create gold --spec resources:iops=many", "iops"),
    ("type set gold", "Nothing to change"),
    ("quota set blue", "Nothing to change"),
    ("quota set blue --gb -5", "--gb"),
    ("quota set blue --gb 99999P", "at most"),
    ("quota set blue --volumes 1.5", "--volumes"),
    ("token create", "--tenant"),
    ("explain --size 0", "--size"),
    ("trace list --since yesterday", "not a time"),
    ("trace list --since 1h --until 2h", "later"),
    ("trace list --outcome won", "placed"),
    ("trace list --limit 0", "limit"),
    ("trace list nowhere", "nowhere"),
    ("trace replay .", "holds no trace"),
    ("trace replay --with nowhere.conf", "nowhere.conf"),
    ("rebalance plan --max-gb 0", "--max-gb"),
    ("rebalance plan --save nowhere/plan.json", "no folder"),
    ("rebalance apply nowhere.json", "nowhere.json"),
    ("rebalance apply capacity.conf", "not JSON"),
    ("rebalance apply plan.json --max-moves 1", "FILE"),
    ("db backup ''", "empty"),
    ("serve --port 70000", "--port"),
    ("--config-file nowhere.conf pool list", "nowhere.conf"),
    ("--config-file other.conf init", "folder"),
]


@pytest.mark.parametrize(("line", "named"), CASES, ids=[ascii(line[:60]) for line, _ in CASES])
def test_bad_input_is_one_line_and_makes_nothing(cli, line, named):
    assert named in cli.error(line, status=2)
    assert list(cli.site.folder.iterdir()) == [cli.site.path]


def test_a_group_without_a_command_lists_its_commands(shell):
    result = shell("volume")
    assert (result.status, result.out) == (2, "")
    assert "create" in result.err
