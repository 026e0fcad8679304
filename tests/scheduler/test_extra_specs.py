import pytest

from capacity.errors import InvalidRequest
from capacity.scheduler import extra_specs
from tests.scheduler.pools import pool


@pytest.mark.parametrize(
    ("spec", "passing", "failing"),
    [
        ("gold", "gold", "Gold"),
        ("two words", "two words", "two"),
        ("True", True, False),
        ("10", 10.0, 11),
        ("= 10", 11, 9),
        ("== 10", "10", 11),
        ("!= 10", 9, "many"),
        (">=10", 10, 9.5),
        ("<= 10", 10, 10.5),
        ("> 10", 11, 10),
        ("< 10", 9, 10),
        ("s== a b", "a b", "a"),
        ("s!= a", "b", "a"),
        ("s< 9", "10", "9"),
        ("s<= b", "b", "c"),
        ("s> b", "c", "b"),
        ("s>= b", "b", "a"),
        ("<in> SCSI", "iSCSI", "FC"),
        ("<is> True", "true", False),
        ("<is> false", False, "maybe"),
        ("<or> a <or> 2", 2, "c"),
        ("nvme", ["ssd", "nvme"], ["ssd"]),
    ],
)
def test_operators(spec, passing, failing):
    assert extra_specs.mismatch(pool("a", capabilities={"k": passing}), {"k": spec}) is None
    assert repr(failing) in extra_specs.mismatch(pool("a", capabilities={"k": failing}), {"k": spec})


def test_a_missing_capability_fails_and_other_scopes_are_skipped():
    state = pool("a", capabilities={"disk": {"rpm": 7200}}, volume_backend_name="bulk")
    assert extra_specs.mismatch(state, {"capabilities:disk:rpm": "7200", "vendor:x": "<odd>"}) is None
    assert extra_specs.mismatch(state, {"volume_backend_name": "bulk", "free_capacity_gb": ">= 100"}) is None
    assert extra_specs.mismatch(state, {"tier": "gold"}) == "has no tier, and the type asks for 'gold'"


def test_the_deployers_capabilities_come_before_the_drivers():
    state = pool("a", capabilities={"tier": "tin"}, extra_capabilities={"tier": "gold"})
    assert extra_specs.mismatch(state, {"tier": "gold"}) is None


@pytest.mark.parametrize(
    "specs",
    [
        {"k": ">= many"},
        {"k": ">= nan"},
        {"k": "<is> perhaps"},
        {"k": "<or>"},
        {"k": "<like> a"},
        {"capabilities:": "a"},
        {"provisioning:type": "sparse"},
        {"resources:iop": "5"},
        {"resources:iops": "-5"},
        {"RESKEY:availability_zones": " ,"},
    ],
)
def test_a_spec_that_can_never_be_read_is_refused_by_name(specs):
    with pytest.raises(InvalidRequest, match=next(iter(specs))):
        extra_specs.check(specs)
