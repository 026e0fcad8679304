import pytest

from capacity.scheduler.expression import ExpressionError, compiled, evaluate
from tests.scheduler.pools import ask, holding, pool

CAPABILITIES = {"tier": "gold", "x": 1.9, "text": "80", "ssd": True, "list": [1], "v2": 7, "allocated_capacity_gb": 0}
POOL = holding(pool("h@array#p", 200, cap_gb=100, reserve=5, capabilities=CAPABILITIES), 30)
REQUEST = ask(10, tenant="007", volume_type="fast", extra_specs={"iops": "500"})


def value(text, option="goodness_function"):
    return evaluate(compiled(option, text), POOL, REQUEST)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * 3 - 4 / 8", 6.5),
        ("10 - 3 - 2", 5),
        ("2 ^ 3 ^ 2", 512),
        ("-2 ^ 2", -4),
        ("2 ^ -1", 0.5),
        ("max(1, 5, 3) + MIN(2, .5) + abs(-1)", 6.5),
        ("capabilities.x + 1", 2.9),
        ("0 ? 1 : 0 ? 2 : 3", 3),
        ("1 and 0 ? 90 : 20", 20),
        ("1 < 2", 100),
        ("capabilities.ssd", 100),
        ("capabilities.ssd ? true : 5", 100),
        ("capabilities.text + extra.iops + capabilities.v2", 587),
        ("stats.total_capacity_gb", 100),
        ("stats.allocated_capacity_gb + capabilities.allocated_capacity_gb", 60),
        ("stats.room_gb", 65),
        ("stats.reserved_percentage", 5),
        ("capabilities.total_volumes", 1),
    ],
)
def test_values_are_what_a_reader_expects(text, expected):
    assert value(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 and 1 and 0", False),
        ("0 or 0 or 1", True),
        ("1 OR 1 AND 0", True),
        ("not 0 == 2", True),
        ("1 == !0 && NOT 0 || 0", True),
        ("1 < volume.size <= 10", True),
        ("3 > 2 > 2", False),
        ("1 <> 2 and 1 != 2", True),
        ("capabilities.tier == 'gold' and volume.volume_type == \"fast\"", True),
        ("capabilities.tier == 1", False),
        ("capabilities.text == 80 and capabilities.text < '100'", True),
        ("volume.project_id == '7'", False),
        ("capabilities.ssd == True and capabilities.ssd == 'True'", True),
        ("stats.pool_name == 'p' and stats.host == 'h@array#p'", True),
        ("volume.size > 5 or capabilities.missing", True),
        ("volume.size\n  > 5", True),
    ],
)
def test_conditions_are_what_a_reader_expects(text, expected):
    assert value(text, "filter_function") is expected


def test_a_drivers_own_utilization_comes_before_ours():
    tree = compiled("goodness_function", "capabilities.utilization")
    assert evaluate(tree, pool("a", capabilities={"utilization": 42}), REQUEST) == 42
    quarter = pool("a")._replace(figures=pool("a", 75).figures)
    assert evaluate(tree, quarter, REQUEST) == 25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("volume.size <", "ends too soon"),
        ("volume.size = 3", "unexpected '= 3' at character 13"),
        ("volume.sise < 3", "did you mean volume.size"),
        ("stats.fre_capacity_gb", "did you mean stats.free_capacity_gb"),
        ("capabilities.tier == gold", "there is no gold"),
        ("qos.iops > 1", "there is no qos.iops"),
        ("capabilities.x.__class__", "there is no"),
        ("open('x')", "there is no function open"),
        ("abs(1, 2)", "abs takes one value"),
        ("'volume.size < 3'", "outer quotes"),
        ("9^9^9", "no finite value"),
        ("1e999", "too large"),
        ("'a' * 999999999", "is not a number"),
        ("1 + " * 2000 + "1", "longer than 4000"),
        ("-" * 1000 + "1", "too complex"),
        ("(1<" * 40 + "volume.size" + "<1)" * 40, "too complex"),
    ],
)
def test_what_can_never_work_is_refused_when_it_is_read(text, message):
    with pytest.raises(ExpressionError, match=message):
        compiled("filter_function", text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("volume.size ^ 9 ^ 9", "no finite value"),
        ("1 / (volume.size - 10)", "1 / 0 has no finite value"),
        ("(-volume.size) ^ 0.5", "no finite value"),
        ("capabilities.tier * 999999999", "'gold' is not a number"),
        ("capabilities.missing", "capabilities.missing is not set"),
        ("capabilities.list", "neither a number nor text"),
    ],
)
def test_what_has_no_value_for_a_pool_says_why(text, message):
    with pytest.raises(ExpressionError, match=message):
        value(text)
