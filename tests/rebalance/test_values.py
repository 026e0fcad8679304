import json

import mock
import pytest

from capacity import config
from capacity.errors import InvalidRequest
from capacity.rebalance import values
from capacity.rebalance.planner import plan
from capacity.rebalance.values import Plan, Settings
from tests.rebalance.clusters import Layout

PLAN = plan(
    Layout().pool("é", *[10] * 8).pool("b").pool("c").planner_input(no_copy_reasons={"c": "remote"}), Settings()
)
MOVE = PLAN.to_json()["moves"][0]


def read_settings(tmp_path, *lines):
    path = tmp_path / "capacity.conf"
    path.write_text("\n".join(["[DEFAULT]", "enabled_backends = a", "[a]", "volume_driver = simulated", *lines]))
    return Settings.from_conf(config.load(path).conf.rebalance)


def test_the_default_settings_are_those_of_a_file_that_names_only_provisioned(tmp_path):
    assert read_settings(tmp_path, "[rebalance]", "metrics = provisioned") == Settings()
    assert read_settings(tmp_path).for_pools([]).metrics == ("provisioned",)


def test_settings_have_a_threshold_and_a_weight_for_every_metric(tmp_path):
    lines = ["metrics = allocated, iops", "thresholds = iops:0.2", "weights = allocated:3", "pool_choice = retry"]
    assert read_settings(tmp_path, "[rebalance]", *lines, "retry_count = 4") == Settings(
        ("allocated", "iops"), {"allocated": 0.1, "iops": 0.2}, {"allocated": 3, "iops": 1}, "retry", 4
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_plan_reads_back_the_same_however_an_editor_saved_it(tmp_path, encoding):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(PLAN.to_json(), indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert Plan.read(path) == PLAN


def test_a_move_may_be_struck_from_a_saved_plan():
    assert Plan.from_json(PLAN.to_json() | {"moves": [MOVE]}).total_gb == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has version 2, and only 1 is known"),
        ({"version": True}, "Expected `int`, got `bool` - at `$.version`"),
        ({"moves": {}}, "Expected `array`, got `object` - at `$.moves`"),
        ({"moves": [MOVE, {}]}, "missing required field `volume_id` - at `$.moves[1]`"),
        ({"moves": [MOVE, MOVE]}, "plan.moves[1] moves volume 'é0' a second time"),
        ({"moves": [MOVE | {"target": None}]}, "Expected `str`, got `null` - at `$.moves[0].target`"),
        ({"moves": [MOVE | {"target": "é"}]}, "must be another pool than the source"),
        ({"moves": [MOVE | {"size_bytes": 0}]}, "size_bytes must be a volume's size"),
        ({"thresholds": {"provisioned": float("nan")}}, "plan.thresholds.provisioned must be a number"),
        ({"thresholds": {"iops": 0.1}}, "plan.groups[0].deviations has no 'iops'"),
        ({"shares": {"a": {}}}, "plan.shares.a has no 'provisioned'"),
        ({"shares": {"a": {"provisioned": {"before": -1, "after": 0}}}}, "must have numbers from 0 up"),
        ({"\udcff": 1}, "not a valid plan"),
    ],
)
def test_a_wrong_field_is_named(change, message):
    with pytest.raises(InvalidRequest) as caught:
        Plan.from_json(PLAN.to_json() | change)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is not JSON"),
        (b'{"version": 1, "mov', "is not JSON"),
        (b"\x80\x81\x82", "is not JSON"),
        (b"[" * 99_999, "is not JSON"),
        (b"[]", "not a valid plan: Expected `object`, got `array`"),
        (b"{}", "missing required field `version`"),
        (b'{"version": 1}', "plan has no 'moves'"),
        (b" " * (2 << 20), "at most 1 MiB"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_plan_is_refused_by_name(tmp_path, content, message):
    path = tmp_path / "plan.json"
    if content is not None:
        path.write_bytes(content)
    with mock.patch.object(values, "MAX_PLAN_BYTES", 1 << 20), pytest.raises(InvalidRequest) as caught:
        Plan.read(path)
    assert str(path) in str(caught.value) and message in str(caught.value)
